"""Reads the desired state of models (`spec.py`) from a model repository or the command line.

`folder.py` reads Triton's layout, with `config_file.py` for the syntax of config.pbtxt and
`config.py` for its meaning. `settling.py` waits for files that are still being written, and
`arguments.py` reads a model that is named on the command line.
"""
