"""Imports an ONNX model as a graph of primitives (see `npu.compiler.ir`).

`importer.import_model` is the entry point. It checks the model (`catalogue`, `limits`), makes its
`inputs` and constant `tensors`, and visits the nodes in topological order (`topology`). A node is
one of these:

- an operator with a converter in `ops/`, which is given a `context.Context`;
- a call of a local function, or an operator that ONNX defines by a function body (`functions`);
- a call of a user's custom kernel.

The registers lack some of ONNX's types: FP16, BF16 and FP8 are held as FP32, 4-bit integers as
bytes, and strings as indices in a `vocabulary`. So the importer tracks the type that the model
gives each tensor (`type_inference`), and `conversions` rounds to it at casts and at the `outputs`.

To add an operator, write a converter in the file of its family in `ops/`:

    @operator("Softsign")
    def softsign(b: Context, x: Node) -> Node:
        return b.div(x, b.add(b.apply("abs", x), 1))

1. It takes the context and then the node's inputs, and returns its output or a list of outputs. An
   optional input needs the default None. An operator of another domain is named with that domain:
   `com.microsoft.QGemm`.
2. `b` builds primitives (`ir.builder.Builder`), and `b.call` converts another ONNX operator.
   `b.apply` takes the functions of `npu.isa.functions`. `common/` has larger building blocks.
3. Read every attribute with `b.attribute`, or pass it to `b.ignore`: a node with an unread one is
   rejected. Raise ValueError for what is unsupported, and the importer adds the node's name.
4. Run `make docs` to update the manual's table. Remove the operator's cases from
   `tests/conformance/not_passing.txt`, and run `pytest tests/conformance -k softsign`.
"""
