"""Runs requests on the card.

Each served model has engines (`engine.py`), which turn its requests into steps. `scheduler.py`
picks the engine whose step is next, and leases it an NPC cluster. They share the limits in
`queue.py`, the timer in `alarm.py`, and what `failures.py` does when a run fails.

- `batching/`: dynamic batching, for a model's raw tensors.
- `token_batching/`: batching by tokens, for text tasks.
- `generation/`: continuous batching, for language models.
- `unbatched/`: work that runs alone, such as preprocessing and transcription.
- `ensembles/`, `sequences/`: Triton's ensembles and sequence batching, which have no steps of their
  own and hand their work to other engines.
"""
