"""The objects of ONNX Runtime's Python API that `InferenceSession` takes and gives.

That package is never imported: its objects are read by their attributes. `options` reads session
options and providers, `termination` watches run options, and `interface` describes a model.
`values` and `binding` have the counterparts of OrtValue and IOBinding, `asynchronous` the threads
of `run_async`, and `placeholder` what ONNX Runtime's own IOBinding asks of a session.
"""
