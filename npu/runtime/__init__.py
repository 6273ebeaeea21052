"""The runtime: loads compiled models on NPC clusters and runs them.

Each layer imports only those before it: `device/` (memory, leases, threads, watchdog), `programs/`
(executables and their cache), `execution/` (a model on one cluster), `user_files/`, `loading/`
(opening models), `multicluster/` (split models), `dispatch`, `load` (from a source to a runnable
model), `deferred` (models that are compiled for a run's inputs), `eager/` (tensors and single
operators), `ort/` (ONNX Runtime's options, values and bindings), and the entry points, `session`
and `ahead_of_time` (`npu.compile`).
"""
