"""Continuous batching for language models, by the core in `npu.generation`.

`generator.py` is the engine. Each answer waits for its reader in a `token_stream.py`.
"""
