"""Imports an ONNX decoder, whose KV cache is among its inputs and outputs, as a decoder's step.

`interface.py` finds what its inputs mean, and `importer.py` feeds them from the step's. Its
attention then reaches the paged cache in one of two ways: `grouped_query.py` replaces
GroupQueryAttention, and `padded_past.py` gives any other graph its past as tensors. `checks.py`
rejects a graph that cannot be served so, and `logit_rows.py` drops the logits that nobody needs.

The decoder of an encoder-decoder model has graphs of another form, from `cross_attention.py`.
"""
