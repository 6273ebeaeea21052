"""Continuous batching on paged KV caches.

`sequence.py` is one request's state. `batch.py` plans the steps of the sequences on one NPC
cluster, and `step.py` runs one. `blocks.py` hands out that cluster's blocks and finds cached
prefixes, and `caches.py` decides how much DDR and host memory the caches take.
"""
