"""The Open Inference Protocol on HTTP.

`service.py` is the server, and `routes.py` the table of what each route does. `call.py` reads a
body, which `compression.py` inflates. `codec.py` converts inference bodies, with `messages.py` for
their JSON and `json_data.py` for the elements of a tensor.
"""
