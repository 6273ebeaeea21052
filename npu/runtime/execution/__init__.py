"""Runs a model on one NPC cluster at a time.

`load_target` loads it, as the `LoadedModel` of `model`, which picks its programs, and `launch` runs
one. `flow` is the control flow between launches, which `dry_run` follows from shapes alone.
`host_memory` charges a run's arrays to the budget, and `outcomes` turns a failed launch into an
error or an FP32 retry.
"""
