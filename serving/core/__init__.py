"""The daemon's vocabulary, free of any transport.

`request.py`, `tensors.py` and `request_limits.py` say what a caller may send, and
`connection_limits.py` how slowly. `config.py` and `options.py` say how a model is to be served, and
`interface.py` applies that to the model's graph.
`declared.py` gives the interface of a model that has no graph, and `card_tensor.py` is a tensor
that stays in DDR between runs.
"""
