"""Lowers a graph with symbolic lengths to one looped program.

`generalise` prepares the graph and records its shape guards in `assumptions`. `lowering` shares
fusion and bufferisation with the scheduler, and makes a loop of each kernel. `attention` fuses
some of those loops, and `slots` lets temporaries share memory.
"""
