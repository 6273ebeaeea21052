"""Passes that put products in INT8, and that expand what is left of a quantised model."""
