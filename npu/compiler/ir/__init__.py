"""The intermediate representation: graphs of primitives, their builders and constant folding."""
