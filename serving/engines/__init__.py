"""Runs requests on the card.

Each model has a `queue.py`, which does the dynamic batching. `scheduler.py` leases a free NPC
cluster to one queue for one batch, and `batch.py` runs that batch.
"""
