"""The objects of ONNX Runtime's Python API that `InferenceSession` takes and gives.

That package is never imported: its objects are read by their attributes. `options` reads session
options and providers, `termination` watches run options, and `interface` describes a model.
`feeds` converts a run's inputs, `values` and `binding` have the counterparts of OrtValue and
IOBinding, and `asynchronous` the threads of `run_async`. `native` detects the settings that have no
getter, and makes the handle that ONNX Runtime's own IOBinding asks of a session.
"""
