"""A typed layer over llvmlite, the host's target, and the cache of machine code."""
