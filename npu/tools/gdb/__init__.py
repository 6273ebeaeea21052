"""`stc gdb`: a debugger for the programs that run on the card.

From the top: `command` reads the flags; `shell/` reads commands and prints; `debugger` steps the
programs; `breakpoints/` decides when to stop; `debuggee/` runs the model or script. `tile_syntax`
parses and formats tiles for all of them.
"""
