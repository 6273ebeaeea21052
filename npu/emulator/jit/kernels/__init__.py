"""Generators of native kernels."""
