"""Lowers a graph with free lengths to one looped program.

`generalise` prepares the graph and records what it takes for granted in `assumptions`. `lowering`
shares fusion and dataflow with the scheduler, and makes a loop of each kernel. `slots` lets
temporaries share memory, and `scans` repeats a program for the steps of a recurrent layer.
"""
