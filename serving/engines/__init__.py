"""Runs requests on the card.

Each served model has an engine (`engine.py`), which turns its requests into steps. `scheduler.py`
picks the engine whose step is next, and leases it an NPC cluster.

`batcher.py` is the engine for dynamic batching. Each request is a `job.py` in its `queue.py`,
`compiling.py` compiles the programs that jobs lack, and `batch.py` is its step.

`token_batcher.py` is the engine for text tasks, which batches by tokens, and `token_batch.py` is
its step. Both kinds of batch move to another NPC cluster by `failover.py`.

`generator.py` is the engine for language models. Each sequence's answer is a `token_stream.py`.

`calls.py` is the engine for what needs no batching, such as preprocessing.
"""
