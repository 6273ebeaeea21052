"""What the daemon needs of the operating system.

`host_memory.py` sizes the memory budget, by what `processes.py` reads from the kernel, and
`allocator.py` says when freed memory goes back. `blocking.py` runs a blocking call on a thread.
"""
