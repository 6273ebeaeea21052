"""Triton's sequence batching: stateful models, whose requests belong to sequences.

`layout.py` checks the control inputs and the implicit state against the graph, and makes the inputs
that callers do not send. `engine.py` orders each sequence's requests and passes them to the dynamic
batcher of its NPC cluster. `table.py` has the active sequences, and `state.py` the state of one.
"""
