"""Dynamic batching: joins whole requests of one shape.

`batcher.py` is the engine. Each request is a `job.py` in its `job_queue.py`, `compiling.py`
compiles the programs that jobs lack, and `batch.py` is its step.
"""
