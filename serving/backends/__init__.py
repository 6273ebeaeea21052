"""Built-in backends: models with no ONNX file, in place of Triton's DALI and Python models.

`kinds.py` has their table, and loads one. `backend.py` has what each is given and must do, and
`engine.py` serves it as a model. `text.py`, `images.py` and `audio.py` have the backends.
"""
