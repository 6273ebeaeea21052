"""Analyses that passes, lowering and the runtime use. Nothing here changes a graph."""
