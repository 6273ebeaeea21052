"""The debugger's command line.

`console` reads lines and `commands` dispatches them: to the debugger, to `memories`, which reads
and writes tiles, and to `views`, which formats the debugger's state.
"""
