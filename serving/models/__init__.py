"""The life of a model, from its desired state to the card.

`model_control.py` decides which of the repository's models are wanted, as the agent in `k8s/` does
for NPUModels. Both hand their goals to `reconciler.py`, which makes `registry.py` match them. The
registry loads each version with `loader.py`, which compiles in a worker and keeps the result in
`compile_cache.py`, whose files are in `cache/`. A loaded version is a `served.py`, with an engine
from `engine_builder.py`, and `collectors.py` exports its metrics.

`graph_inputs.py` first applies the configuration to the graph's inputs, and `shared_loads.py` has
the loads that requests demand. `language_model.py` gives a language model its KV cache.
"""
