"""The Open Inference Protocol on gRPC.

`service.py` is the server, and `calls.py` the table of what each call does. `protocol.py` loads the
messages, `codec.py` converts their tensors and `wire.py` pre-parses large ones. `stream.py` and
`health.py` are the other kinds of call, and `sockets.py` closes the port. `client.py` is the client
of `stc infer`.
"""
