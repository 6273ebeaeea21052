"""Splits a model across NPC clusters: by batch (data parallel), or by layers (pipeline parallel).

`plan` chooses between the two. For a pipeline, `layers` lists where the graph may be cut, `cuts`
chooses among those boundaries, and `parts` extracts each NPC cluster's part.
"""
