"""The `stc` command.

`main` finds the subcommands, which share `options` and `progress_lines`. Each other file or folder
is one subcommand.
"""
