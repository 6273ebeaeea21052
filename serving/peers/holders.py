"""The old name that k8s/agent/directory.py still imports."""

from serving.peers.discovery import Peer

Holder = Peer
