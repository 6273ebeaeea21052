"""Models that are split across several NPC clusters.

`batches` is data parallelism and `layers` is pipeline parallelism. Both build on `model`, and hold
a `LoadedModel` for each part.
"""
