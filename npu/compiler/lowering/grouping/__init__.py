"""Graph scheduling: groups operators, slices each group, and places its buffers."""
