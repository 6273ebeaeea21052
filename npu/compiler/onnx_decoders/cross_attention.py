"""Imports the decoder of an encoder-decoder model, as optimum exports it, as two graphs.

Such a decoder takes its positions from the length of its past and may have no causal mask, so a
step is one token of one sequence. See `npu.compiler.decoding.encoder_decoder` for the graphs.
"""

import re
from collections.abc import Mapping, Sequence

import onnx

from npu.compiler.decoding import encoder_decoder as names
from npu.compiler.frontend.common.indices import rows_at
from npu.compiler.frontend.importer import Scope, model_scope
from npu.compiler.frontend.inputs import fed_inputs
from npu.compiler.frontend.tensors import OnnxModel, element_type
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.graph import Graph, Node
from npu.compiler.ir.primitives import Concat, Input, Scatter, require
from npu.compiler.onnx_decoders.checks import check_straight_line
from npu.errors import quoted
from npu.isa import dims
from npu.isa.dims import Dims
from npu.isa.dtypes import DType

_TOKENS, _HIDDEN, _BRANCH = "input_ids", "encoder_hidden_states", "use_cache_branch"
_PAST = re.compile(r"past_key_values(\.\d+\.(decoder|encoder)\.(?:key|value))")


def import_cross(first: OnnxModel, with_past: OnnxModel, hidden: Dims) -> Graph:
    """Of the decoder for a first token, only the projections of the encoder's output are kept."""
    b = Builder("cross")
    given = b.emit(Input(names.HIDDEN, DType.FP32, hidden))
    values = {_TOKENS: b.emit(Input(names.TOKEN, DType.INT64, (1, 1))), _HIDDEN: given}
    for kind in ("decoder", "encoder"):
        for name, (heads, size) in _pasts(with_past, kind).items():
            values[name] = b.emit(Input(name, DType.FP32, (1, heads, 1, size)))
    scope = _converted(first, values | {_BRANCH: b.constant([False], DType.BOOL)})
    outputs = {name: _output(scope, _present(name)) for name in _pasts(with_past, "encoder")}
    return _checked(Graph((given,), outputs))


def import_step(with_past: OnnxModel, hidden: Dims) -> Graph:
    b, own = Builder("step"), _pasts(with_past, "decoder")
    require(
        len(set(own.values())) == 1, "it has no past_key_values of one shape for its own tokens"
    )
    (heads, size), length = next(iter(own.values())), dims.symbol("past")
    inputs = (
        b.emit(Input(names.TOKEN, DType.INT64, (1, 1))),
        b.emit(Input(names.EARLIER, DType.INT32, (length,))),
        b.emit(Input(names.CACHE, DType.FP32, (dims.symbol("capacity"), len(own), heads, size))),
    )
    token, earlier, cache = inputs
    rows = rows_at(b, cache, earlier, from_end=False)
    pasts = {x: b.transpose(b.slice(rows, 1, n, 1), (1, 2, 0, 3)) for n, x in enumerate(own)}
    cross = {
        name: b.emit(Input(name, DType.FP32, (1, shape[0], hidden[1], shape[1])))
        for name, shape in _pasts(with_past, "encoder").items()
    }
    values = {_TOKENS: token, _BRANCH: b.constant([True], DType.BOOL), **pasts, **cross}
    values[_HIDDEN] = b.emit(Input(names.HIDDEN, DType.FP32, hidden))
    values["cache_position"] = b.sizes([length])
    scope = _converted(with_past, values)
    new = [_appended(scope, name, past) for name, past in pasts.items()]
    row = b.reshape(b.concat(new, 0), (1, *cache.shape[1:]))
    logits = _output(scope, "logits")
    outputs = {
        names.LOGITS: b.reshape(logits, (1, 1, *logits.shape[-1:])),
        names.CACHE: b.emit(Scatter(), cache, b.sizes([length]), row),
    }
    return _checked(Graph((*inputs, *cross.values()), outputs))


def _pasts(model: OnnxModel, kind: str) -> dict[str, Sequence[int]]:
    """The heads and head size of each input that has the decoder's or the encoder's past."""
    found: dict[str, Sequence[int]] = {}
    for info in fed_inputs(model.proto.graph):
        if isinstance(info.name, str) and (past := _PAST.fullmatch(info.name)) and past[2] == kind:
            shape = tuple(each.dim_value for each in info.type.tensor_type.shape.dim)
            is_known = len(shape) == 4 and min(shape[1::2]) > 0
            require(is_known, "{} must declare its heads and their size", quoted(info.name))
            found[info.name] = shape[1::2]
    require(found, "it has no inputs such as past_key_values.0.{}.key", kind)
    return found


def _present(past: str) -> str:
    return _PAST.sub(r"present\1", past)


def _converted(model: OnnxModel, values: Mapping[str, Node]) -> Scope:
    scope = model_scope(*model)
    for info in fed_inputs(model.proto.graph):
        require(info.name in values, "its input {} is not supported", quoted(info.name))
        _check_type(info, values[info.name])
        scope.define(info.name, values[info.name], None)
    scope.convert_graph(model.proto.graph)
    return scope


def _check_type(info: onnx.ValueInfoProto, value: Node) -> None:
    own = element_type(info.type.tensor_type.elem_type)
    problem = "its input {} must be {}, not {}"
    require(own is value.dtype, problem, quoted(info.name), value.dtype.name, own.name)


def _output(scope: Scope, name: str) -> Node:
    node = scope.watched(name).node
    check_straight_line(scope.partial_graph, node)
    return node


def _appended(scope: Scope, name: str, past: Node) -> Node:
    present = _output(scope, _present(name))
    is_appended = present.op == Concat(2) and len(present.inputs) == 2 and present.inputs[0] is past
    require(is_appended, "{} is not its past with a token appended", quoted(_present(name)))
    return present.inputs[1]


def _checked(graph: Graph) -> Graph:
    for node in graph.nodes:
        if isinstance(node.op, Input) and node not in graph.inputs:
            raise ValueError(f"it uses {quoted(node.op.name)} where it should have no need of it")
    return graph
