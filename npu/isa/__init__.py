"""The instruction set architecture: all that the compiler and the emulator must agree on.

    dtypes, dims, tile          operands: element types, symbolic lengths and strided views
    instructions, functions     the five instructions, and the VME's functions
    program, origins, schedule  programs, and their debug information
    memory, status              the state of the machine during a launch
    costs, disassembler         each instruction's cycles, and its text

`verification` proves programs safe, `looped` adds hardware loops, and `storage` has the file
format.
"""
