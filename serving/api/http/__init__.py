"""The HTTP server, which the adapters of all protocols share.

`service.py` is the server, and `connections.py` bounds its connections. Each protocol gives it an
`adapter.py`: its routes, and the form of its `errors.py`. `call.py` reads a body, and `response.py`
sends one, whole or as server-sent events. `multipart.py` parses a form.
"""
