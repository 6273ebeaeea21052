"""Requests and tensors without a transport, and the data plane that every adapter calls."""
