"""The values of large constants, which know nothing of graphs.

A `lazy` one is read only as it is packed, and `lazy_ops` folds it. A `narrow` one remembers the
codes that it is made of.
"""
