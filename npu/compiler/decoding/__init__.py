"""Decoders: language models as graphs of one *step*, which adds tokens to some sequences.

`step.py` names the inputs and outputs of every such graph. `builder.py` helps a frontend to build
one, and owns the layout of the KV cache. `chunks.py` cuts a prompt into steps.
`encoder_decoder.py` has the two graphs of a decoder that attends to an encoder.
"""
