"""Batching by tokens: joins texts of any length, from any requests to a text task.

`token_batcher.py` is the engine, and `token_batch.py` is its step.
"""
