"""The intermediate representation (IR): a dataflow graph of primitives with symbolic shapes.

- `graph`: `Node`, `Graph`, and `Graph.rewrite`, with which every pass is written.
- `primitives`, `control`, `custom_primitive`: the operations that a node can have, with their type
  inference. `custom_form` is the body of a traced custom kernel.
- `builder` makes nodes, with constant `folding`. `flow_builder` adds branches, loops and
  data-dependent shapes, and `quantised` adds matrix products of quantised tensors.
- `constants/`: the values of large constants. `tied` finds one that is both a matrix and a table.
- `named_axes`: the names that the model gives its inputs' axes.
- `element_types`: the types of models that the registers lack. `edge` says which inputs and
  outputs have them.
"""
