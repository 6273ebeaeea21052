"""Builds a decoder's step (see `npu.compiler.decoding`) from a Hugging Face checkpoint.

`importer.import_checkpoint` is the entry point. It reads `config.json` (`config`) and the headers
of the shards (`safetensors`), and calls the architecture's file in `architectures/`. That takes
its tensors by name from `weights.Weights`, and builds the graph from `layers` and `rotary`.

To add an architecture, write its `build(config, weights)`, add it to the table in `importer`, and
add a variant to `tests/compiler/frontend/checkpoints/test_against_transformers.py`. Names,
defaults and arithmetic are those of transformers.
"""
