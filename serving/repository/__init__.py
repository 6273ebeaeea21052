"""Reads the desired state of models (`spec.py`) from a model repository or the command line.

`folder.py` reads Triton's layout, with `config_file.py` for the syntax of config.pbtxt, `config.py`
for its meaning (with `tensors.py` and `schedulers/`), `versions.py` for what it chooses to serve,
and `checksums.py` to verify the files.
`reporting.py` gives a configuration back to callers. `settling.py` waits for files that are still
being written, and `local_models.py` lists those of a model outside a repository. `arguments.py`
reads a model that is named on the command line.
"""
