"""From an image file to a model's `pixel_values`.

The host checks the file in `headers.py`, and `decoding.py` gives its pixels as they are stored.
All the rest is on the card: `preprocessor.py` launches the programs of `colour.py` and
`resizing.py`, at the places that `geometry.py` works out from the model's `settings.py`.
"""
