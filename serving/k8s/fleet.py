"""Nodes, as the agent reads them."""

from daemonkit.k8s import NODES_PATH, labels_of

__all__ = ["NODES_PATH", "labels_of"]
