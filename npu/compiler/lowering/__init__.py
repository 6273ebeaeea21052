"""From a graph with fixed shapes to a program: groups, tiles, memory and phases."""
