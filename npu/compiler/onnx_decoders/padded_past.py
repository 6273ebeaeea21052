"""Gives a graph its past as transformers does for a batch: padded on the left, and masked.

The graph's own attention runs, whatever it is. That costs a copy of the past in each step.
"""

from collections.abc import Mapping, Sequence

from npu.compiler.decoding.builder import StepBuilder
from npu.compiler.decoding.step import BLOCK_TOKENS
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Converter
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node, in_order
from npu.compiler.onnx_decoders import checks
from npu.compiler.onnx_decoders.interface import Interface
from npu.errors import quoted
from npu.isa.dtypes import DType


class PaddedPast:
    """The past and the new tokens together are as long as the blocks of the longest sequence."""

    def __init__(self, builder: StepBuilder, interface: Interface) -> None:
        b, (sequences, tokens) = Builder("past"), builder.tokens.shape
        self._builder, self._interface = builder, interface
        self.converters: Mapping[str, Converter] = {}
        length = builder.capacity - tokens
        starts = b.reshape(builder.starts, (sequences, 1))
        firsts = b.sub(starts, b.cast(b.sizes(length), DType.INT32))  # Padding is negative.
        self.mask = b.apply("le", 0, b.add(firsts, counting(b, builder.capacity, DType.INT32)))
        positions = b.add(firsts, counting(b, length, DType.INT32))
        self.pasts = builder.read(b, range(len(interface.layers)), positions)
        # A table that the graph slices to that length must not be too short for the padding.
        longest = interface.context_length
        self.context_length = longest - longest % BLOCK_TOKENS or longest

    def finish(self, logits: Node, appended: Sequence[Sequence[Node]]) -> None:
        """Check that padding can change nothing, and store the new keys and values."""
        b, builder, interface = Builder("present"), self._builder, self._interface
        used = set(in_order([logits], lambda node: node.inputs))
        for name, given in ((interface.mask, self.mask), (interface.positions, builder.positions)):
            if given not in used:
                raise ValueError(
                    f"it does not use the input {quoted(name)}, so sequences of different lengths "
                    "could not share a step; export it with that input, or with onnxruntime-genai"
                )
        checks.check_positions(logits, builder, [x for past in self.pasts for x in past])
        sequences, tokens = builder.tokens.shape
        shape = (sequences, interface.kv_heads, tokens, interface.head_size)
        for layer, parts in enumerate(appended):
            builder.store(b, layer, *(b.move_axis(b.reshape(x, shape), 1, 2) for x in parts))
