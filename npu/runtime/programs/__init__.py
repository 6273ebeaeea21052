"""Compiles a model's programs for given shapes, and caches them.

`signature` binds input shapes to symbols. `executables` and `looped` prepare scheduled and looped
programs for launch, and `cache` chooses between the two. `weightless` is for compiling in a worker.
`edge_codec` converts the strings and narrow types of inputs and outputs.
"""
