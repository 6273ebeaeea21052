"""Runs requests on the card.

Each model has a `queue.py`, which does the dynamic batching. `scheduler.py` picks the queue
whose batch is next, and `batch.py` runs that batch.
"""
