"""Subcommands of `stc`. Each imports its work inside the function, so that `--help` is quick.

`serve.py` turns flags into settings, and `process.py` runs the daemon with them and prints its
`announcement.py`. `controller.py`, `infer.py` and `demo.py` are one subcommand each.
"""
