"""The adapters, one folder a protocol. They only translate.

An adapter turns what it receives into a call for the data plane, and the result or the error into
its own messages and status codes. Those on HTTP share the server in `http/`. All of them convert
large bodies with `converter.py`, inflate them with `compression.py`, and tell a stalled caller from
a slow one with `progress.py`. `picker.py` adds a page of metrics for a gateway.

`kserve/` and `openai/` are the protocols. `tasks/` has the latter's handlers for embedding,
reranking and classifying, and `text/` has what all routes for language models and tasks share.
"""
