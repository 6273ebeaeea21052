"""Looped programs: hardware loops over tiles, whose lengths and addresses are set at launch.

`program` has their form. `tiling` says how a loop is cut into trips, and `unrolling` which of the
five instructions each trip issues, so together they define what a looped program does. `verifier`
proves one safe for all lengths, with the help of `initialisation`. At a launch, `registers`
evaluates the formulas and `layout` puts the buffers in DDR. `disassembler` gives their text.

`rounds` has one trip for each NPC, from which `unrolling` and `paged_attention` build instructions.
"""
