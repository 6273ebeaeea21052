"""Forwards a request for a model that this daemon cannot run to a peer: a daemon that can.

`forwarder.py` picks the peer from a directory, and sends over one of `links.py`.
"""
