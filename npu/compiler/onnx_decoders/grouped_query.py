"""Converts each GroupQueryAttention to attention on the paged cache."""

import math
from collections.abc import Mapping, Sequence

from npu.compiler.decoding.builder import StepBuilder
from npu.compiler.frontend.common.indices import counting
from npu.compiler.frontend.context import Context, Converter
from npu.compiler.frontend.ops.contrib import grouped_query as operator
from npu.compiler.frontend.ops.contrib.operands import as_indices, number, reject, shaped
from npu.compiler.frontend.ops.contrib.rotary import Rotation
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Node, in_order
from npu.compiler.ir.primitives import Input
from npu.compiler.onnx_decoders.interface import Interface
from npu.errors import quoted
from npu.isa import dims
from npu.isa.dtypes import DType

OPERATOR = "com.microsoft.GroupQueryAttention"
_PAST = "past"
_INPUT_COUNT = 17


class PagedGroups:
    """The operator says what its lengths mean, so those of the step take their place.

    `mask` and `pasts` are placeholders, which nothing else may read.
    """

    def __init__(self, builder: StepBuilder, interface: Interface) -> None:
        b, (sequences, tokens), length = Builder("past"), builder.tokens.shape, dims.symbol(_PAST)
        self._builder, self.context_length = builder, interface.context_length
        self.converters: Mapping[str, Converter] = {OPERATOR: self._convert}
        self.mask = b.emit(Input(interface.mask, DType.BOOL, (sequences, length + tokens)))
        shape = (sequences, interface.kv_heads, length, interface.head_size)
        self.pasts = [
            [b.emit(Input(name, DType.FP32, shape)) for name in layer.past]
            for layer in interface.layers
        ]
        self._unused = {tuple(past): layer for layer, past in enumerate(self.pasts)}
        self._stored: dict[int, list[Node]] = {}

    def finish(self, logits: Node, appended: Sequence[Sequence[Node]]) -> None:
        """Check that the operators have done all that the graph does with its cache."""
        stored = [x for parts in self._stored.values() for x in parts]
        for node in in_order([logits, *stored], lambda node: node.inputs):
            if _PAST in node.symbols:
                name = node.op.name if isinstance(node.op, Input) else node.origin
                raise ValueError(
                    f"it uses the mask, the past or their length outside GroupQueryAttention, at "
                    f"{quoted(name)}; build it again with onnxruntime-genai's model builder"
                )
        if list(appended) != [self._stored.get(layer) for layer in range(len(self.pasts))]:
            raise ValueError("each layer's present must come from its GroupQueryAttention")

    def _convert(self, b: Context, *given: Node | None) -> list[Node]:
        if len(given) > _INPUT_COUNT or not (given and given[0]):
            raise ValueError(f"it takes a query, and at most {_INPUT_COUNT} inputs")
        _, key, value, *pasts, _, _, cos, sin, position_ids, bias, sink = _padded(given, 0, 12)
        k_scale, v_scale, q_weight, k_weight, query_seqlens = _padded(given, 12, _INPUT_COUNT)
        operator.check_supported(b, k_scale, v_scale, query_seqlens)
        reject("build the model with onnxruntime-genai's model builder", attention_bias=bias)
        if not number(b, "causal", 1):
            raise ValueError("a decoder's attention must be causal")
        if (layer := self._unused.pop(tuple(filter(None, pasts)), None)) is None:
            raise ValueError("its past must be two of the model's inputs, and its own")
        (sequences, tokens), (_, heads, _, size) = self._shape, self.pasts[layer][0].shape
        query, key, value = operator.normalised_heads(b, given[0], key, value, q_weight, k_weight)
        query = shaped(b, query, "query", sequences, None, tokens, size)
        key, value = (shaped(b, x, "key", sequences, heads, tokens, size) for x in (key, value))
        is_interleaved = bool(number(b, "rotary_interleaved", 0))
        if number(b, "do_rotary", 0):
            rotation = self._rotation(b, position_ids, cos, sin, is_interleaved)
            query, key = rotation.of(b, query), rotation.of(b, key)
        new = self._stored[layer] = [key, value]
        presents = [b.concat(pair, 2) for pair in zip(self.pasts[layer], new, strict=True)]
        return [self._attended(b, layer, query, key, value, sink), *presents]

    @property
    def _shape(self) -> dims.Dims:
        return self._builder.tokens.shape

    def _rotation(
        self, b: Context, ids: Node | None, cos: Node | None, sin: Node | None, interleaved: bool
    ) -> Rotation:
        if not (cos and sin):
            raise ValueError("do_rotary needs the inputs cos_cache and sin_cache")
        positions = as_indices(b, ids or self._builder.positions, "position_ids")
        positions = shaped(b, positions, "position_ids", *self._shape)
        rotation = Rotation.looked_up(b, positions, cos, sin, interleaved)
        if isinstance(cos.shape[0], int):
            self.context_length = min(self.context_length, cos.shape[0])
        return rotation

    def _attended(
        self, b: Context, layer: int, query: Node, key: Node, value: Node, sink: Node | None
    ) -> Node:
        """Paged attention has no soft cap and no sink. For those, the keys are copied out."""
        builder, (sequences, heads, tokens, size) = self._builder, query.shape
        new = [b.move_axis(each, 1, 2) for each in (key, value)]
        if number(b, "qk_output", 0):
            raise ValueError("qk_output is not supported in a decoder")
        if sink or number(b, "softcap", 0.0) > 0 or number(b, "smooth_softmax", 0) == 1:
            builder.store(b, layer, *new)
            positions = b.cast(builder.positions, DType.INT64)
            ends = b.add(b.reduce("max", positions, [1]), 1)
            every = counting(b, builder.capacity, DType.INT32)
            written = b.apply("select", b.apply("lt", every, b.cast(ends, DType.INT32)), every, -1)
            ((keys, values),) = builder.read(b, [layer], written)
            return operator.attended(b, query, keys, values, positions, ends, None, sink)[0]
        scale = number(b, "scale", 0.0) or 1 / math.sqrt(dims.evaluate(size, {}))
        window = operator.window_of(b)
        mixed = builder.attend(b, layer, b.move_axis(query, 1, 2), new[0], new[1], scale, window)
        return b.reshape(mixed, (sequences, tokens, heads * size))


def _padded(given: Sequence[Node | None], start: int, stop: int) -> list[Node | None]:
    return [given[number] if number < len(given) else None for number in range(start, stop)]
