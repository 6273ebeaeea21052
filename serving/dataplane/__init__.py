"""The one way from any adapter to a model.

An adapter wraps what it receives as a `call.py`, and gives it to `plane.py` with a handler. The
data plane authorises, admits, routes and counts the call. Only then does the handler get what it
works on: the `local.py` server, model control, or a loaded model.
"""
