"""What every API for language models and tasks shares.

`calls.py` finds the model that an HTTP body names. `fields.py` reads a request's JSON, and refuses
what it would be wrong to ignore. `sampling.py` has the fields that say how to generate,
`prompts.py` takes tokenising off the event loop, and `choices.py` generates a request's choices.
"""
