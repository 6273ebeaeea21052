"""Splits a model across clusters: by the rows of its batch, or into parts that run in turn."""
