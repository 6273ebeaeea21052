"""The JIT: executes a program as a table of calls to native kernels, compiled by LLVM.

`executor` is the entry point. From the top down:

    binding      zero-copy inputs and outputs
    looped       the table and dispatcher for looped programs
    table        encodes a scheduled program's calls
    rewrites     removes nearly all copies, which are verified and timed but not executed
    calls        selects the native kernels, and their arguments, for each of the `operations`
    sparsity     guesses which operands have zeros worth skipping
    kernels      generates the native kernels
    dispatcher   the native loop that makes the calls, on any number of threads
    llvm         the typed layer over llvmlite that all native code is written in
"""
