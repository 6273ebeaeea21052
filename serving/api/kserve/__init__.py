"""KServe's Open Inference Protocol, with Triton's extensions.

`grpc/` and `http/` are its two transports. Both inflate bodies with `compression.py`, read
parameters with `parameters.py`, and build their responses from the fields in `responses.py`.
"""
