"""Forwards a request for a model that this daemon cannot run to a peer: a daemon that can.

`forwarder.py` picks the peer from a directory, and sends over one of `links.py`. It holds the
requests of a model whose only peer is being replaced. A streamed answer is relayed as it comes, and
once it has begun no other peer is tried. `sequences.py` keeps each sequence with one peer.
"""
