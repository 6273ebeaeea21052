"""Chooses the native kernels, and their arguments, for each instruction."""
