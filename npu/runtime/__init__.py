"""The runtime: loads compiled models on NPC clusters and runs them.

Each layer imports only those before it: `device/` (memory, leases, threads, watchdog), `programs/`
(executables and their cache), `execution/` (a model on one cluster), `user_files/`, `loading/`
(opening models), `multicluster/` (split models), `dispatch`, `load` (from a source to a runnable
model), `eager/` (tensors and single operators), and `session`, the public entry point.
"""
