"""Forwards a request for a model that this daemon cannot run to a peer: a daemon that can.

`forwarder.py` picks the peer from a directory, and sends over one of `links.py`. It holds the
requests of a model whose only peer is being replaced.
"""
