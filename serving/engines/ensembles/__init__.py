"""Triton's ensembles: models whose steps are other models, their members.

`members.py` finds the members and checks their tensors against the steps. `engine.py` serves an
ensemble, and `run.py` takes one request through its steps, with the tensors between them in
`tensors.py`.
"""
