"""The compiler: from an ONNX model to a graph of primitives, and from that graph to programs.

Once for each model, `from_onnx.compile_onnx` imports it (`frontend/`) into the intermediate
representation (`ir/`) and optimises it (`passes/`, with `analysis/`), as `options` ask. The result
is a `compiled.CompiledModel`, which `storage/` saves as a .stcm file. `from_checkpoint` does the
same for a language model's safetensors, whose graph is one step of `decoding/`, and
`from_onnx_decoder` for its ONNX export, through `onnx_decoders/`. `from_encoder_decoder` compiles
an encoder with its decoder.

Then, for given input shapes, `partition/` cuts the graph at control flow and custom kernels, and
`lowering/` turns each part into a program of the card's instructions. `fourier/` expands Fourier
transforms, `custom/` custom kernels, and `multicluster/` splits a model across NPC clusters.

None of this is public API: use `npu.compile`.
"""
