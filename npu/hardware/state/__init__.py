"""The cards of a node as files, which several processes share."""
