"""Reads `ensemble_scheduling` and `sequence_batching`, and checks what needs no other file."""
