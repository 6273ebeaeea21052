"""What the daemon records about itself.

`metrics.py` has the Prometheus series, `statistics.py` and `compilations.py` each model's totals,
`generation.py` those of language models, and `redaction.py` keeps secrets and paths out of
messages.
"""
