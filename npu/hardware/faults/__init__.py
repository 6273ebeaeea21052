"""Faults: their records, their injection, and the health that follows from them."""
