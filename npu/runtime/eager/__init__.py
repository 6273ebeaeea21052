"""Eager mode: the tensors that `npu.host` and sessions hand out, and operators on them.

`pending` tracks what streams still have to do with a tensor, and `handle` joins that to its DDR.
`operators` runs one ONNX operator on handles, and `tensor` adds those as Python's operators.
"""
