"""The Prometheus exporter: the readings of a node's cards, and which pods hold them."""
