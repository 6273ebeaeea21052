"""The Open Inference Protocol on gRPC.

`service.py` is the server, `call.py` reads a message, and `calls.py` is the table of what each call
does. `protocol.py` loads the messages, `codec.py` converts their tensors and `wire.py` pre-parses
large ones. `stream.py` and `health.py` are the other kinds of call. `connections.py` bounds what
gRPC itself does not, by watching its `sockets.py` and pacing each `handover.py`. `client.py` is the
client of `stc infer`. `generate.py` answers a language model's request in a stream.
"""
