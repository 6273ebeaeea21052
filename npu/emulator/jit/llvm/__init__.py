"""A typed layer over llvmlite, in which all native code is written.

`code` has functions, control flow and values. `pointers`, `conversions` and `arithmetic` add loads
and stores, casts and the VME's functions. `target` compiles and loads the result for the host's
CPU, and `disk_cache` keeps it between processes.
"""
