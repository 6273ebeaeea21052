"""Facts about a graph that passes and lowering ask for. Nothing here changes a graph."""
