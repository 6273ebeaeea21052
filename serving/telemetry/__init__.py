"""What the daemon records about itself.

`metrics.py` has the Prometheus series, with those of `generation.py`, `sequences.py` and
`decoding.py`. `statistics.py` and `compilations.py` have each model's totals, and `counters.py`
counts in both. `redaction.py` keeps secrets and paths out of messages.
"""
