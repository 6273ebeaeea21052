"""Runs a model on one NPC cluster at a time.

`load_target` loads it, as the `LoadedModel` of `model`, which launches its programs. `flow` is the
control flow between launches, and `outcomes` turns a failed launch into an error or an FP32 retry.
"""
