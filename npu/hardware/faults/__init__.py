"""Fault injection: `injection` writes the `records`, and `health` is computed from them."""
