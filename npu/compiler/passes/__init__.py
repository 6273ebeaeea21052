"""Graph passes that run once for each model. Each is a function from graph to graph.

`npu.compiler.from_onnx` runs them in this order: `quantisation.dequantise`,
`common_subexpressions`, `sink_views`, `fold_batch_norms`, `quantisation.quantise` (for INT8),
`precision` and `pack_weights`, with `tied_embeddings`. `from_checkpoint` starts with
`quantisation.round_weights`, and needs only some of the others.

`pack_tokens` runs later, on a text encoder's stored graph, when that is loaded.
"""
