"""Executes programs on the host, and models how long the card would take.

`reference` is the interpreter that defines what each instruction does. `jit` gives the same results
from native code. `timing` counts the card's cycles, and executes nothing.
"""
