"""Cuts a graph into subgraphs that become programs of their own."""
