"""What every API for text shares, on any transport.

`calls.py` finds the model that a body names. `fields.py` reads a request's JSON, and refuses what
it would be wrong to ignore. `sampling.py` has the fields that say how to generate, `prompts.py`
takes tokenising off the event loop, and `choices.py` generates a request's choices.
"""
