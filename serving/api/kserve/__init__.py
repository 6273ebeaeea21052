"""KServe's Open Inference Protocol, with Triton's extensions.

`grpc/` and `http/` are its two transports. Both read parameters with `parameters.py`, and build
their responses from the fields in `responses.py`. `generation.py` is a language model's request.
"""
