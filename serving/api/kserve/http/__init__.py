"""The Open Inference Protocol on HTTP.

`service.py` is the server, `connections.py` bounds its connections, and `routes.py` is the table of
what each route does. `call.py` reads a body, and `response.py` sends one. `codec.py` converts
inference bodies, with `messages.py` for their JSON and `json_data.py` for the elements of a tensor.
"""
