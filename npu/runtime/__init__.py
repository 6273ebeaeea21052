"""The runtime: loads compiled models on NPC clusters and runs them.

Each layer imports only those before it: `device/` (memory, leases, threads, watchdog), `programs/`
(executables and their cache), `execution/` (a model on one cluster), `loading/` (opening models),
`multicluster/` (split models), `eager/` (tensors and single operators), and `session`, the public
entry point.
"""
