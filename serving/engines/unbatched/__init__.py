"""Engines whose jobs each run alone. Both build on the queue in `jobs.py`.

In `calls.py` a job is one step, on any NPC cluster. In `resumable.py` it is many, which stay on the
NPC cluster that has its state.
"""
