"""The supported operators and opsets, and validation of a node against its ONNX schema."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache, lru_cache

import onnx

from npu.compiler.frontend import functions, ops  # noqa: F401 (importing `ops` fills OPERATORS)
from npu.compiler.frontend.context import OPERATORS
from npu.compiler.frontend.remedies import remedy_for
from npu.compiler.frontend.topology import node_name, subgraphs
from npu.errors import ModelError, quoted

OLDEST_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()
_DEFAULT_DOMAINS = ("", "ai.onnx")
_NAMES_SHOWN = 5
# ONNX Runtime's tools write these in the default domain of any opset. Both have the attributes and
# the types of the LayerNormalization of this opset.
_LAYER_NORMS, _LAYER_NORM_OPSET = ("LayerNormalization", "SimplifiedLayerNormalization"), 17
_REQUIRED = onnx.defs.OpSchema.FormalParameterOption.Single


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = NEWEST_OPSET) -> int:
    """The version of the default domain. Other domains matter only if a node uses them."""
    opset = max((x.version for x in imports if x.domain in _DEFAULT_DOMAINS), default=default)
    if not 0 < opset <= NEWEST_OPSET:
        raise _wrong_opset(opset)
    return int(opset)


def operator_name(node: onnx.NodeProto) -> str:
    """Its key in `OPERATORS`: `Conv`, or for another domain `com.microsoft.QGemm`."""
    return str(node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}")


@cache
def expandable() -> frozenset[str]:
    """The operators with no converter, whose ONNX function body uses only supported operators.

    A context-dependent body cannot be checked here: it is checked when a node is expanded.
    """
    bodies = {
        schema.name: {node.op_type for node in schema.function_body.node}
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain and schema.name not in OPERATORS and functions.has_body(schema)
    }
    return frozenset(name for name, used in bodies.items() if used <= {*OPERATORS, *bodies})


def check_supported(model: onnx.ModelProto, custom: Collection[str] = ()) -> None:
    """Reports all unsupported operators in one error. Those in `custom` have custom kernels."""
    unsupported = defaultdict(list)
    for node, name in operator_nodes(model, custom):
        kind = operator_name(node)
        if kind not in OPERATORS and kind not in expandable():
            unsupported[kind].append(quoted(name))
    entries = []
    for kind, names in unsupported.items():
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        entries.append(f"{quoted(kind)[1:-1]} at {', '.join(names[:_NAMES_SHOWN])}{more}")
    entries += dict.fromkeys(remedy_for(kind, custom) for kind in unsupported)
    if entries:
        raise ModelError(f"unsupported operators: {'; '.join(entries)}")


def operator_nodes(
    model: onnx.ModelProto, custom: Collection[str]
) -> Iterator[tuple[onnx.NodeProto, str]]:
    """Each operator node with its name, including those of subgraphs and called functions."""
    local = functions.local_functions(model)
    unread, bodies = dict(local), [model.graph.node]
    for body in bodies:
        for number, node in enumerate(body):
            bodies += [each.node for each in subgraphs(node)]
            if operator_name(node) in custom:
                continue
            if (key := functions.key_of(node)) not in local:
                yield node, node_name(node, number)
            elif key in unread:
                bodies.append(unread.pop(key).node)


def checked_schema(node: onnx.NodeProto, opset: int) -> onnx.defs.OpSchema:
    """An opset below OLDEST_OPSET is accepted for an operator that has not changed up to it."""
    schema, types = _schema(node.op_type, opset)
    for each in node.attribute:
        if each.name not in types:
            raise ValueError(f"opset {opset} does not have the attribute {quoted(each.name)}")
        if onnx.AttributeProto.AttributeType.Name(each.type) != types[each.name]:
            raise ValueError(f"the attribute {quoted(each.name)} must be {types[each.name]}")
    return schema


@lru_cache(maxsize=1024)
def _schema(kind: str, opset: int) -> tuple[onnx.defs.OpSchema, dict[str, str]]:
    """Also the type of each attribute. onnx copies all of that whenever it is asked."""
    if kind in _LAYER_NORMS:
        kind, opset = _LAYER_NORMS[0], max(opset, _LAYER_NORM_OPSET)
    try:
        schema = onnx.defs.get_schema(kind, opset)
    except onnx.defs.SchemaError:
        raise ValueError(f"opset {opset} does not have this operator") from None
    if onnx.defs.get_schema(kind, max(opset, OLDEST_OPSET)).since_version > opset:
        raise _wrong_opset(opset)
    declared = schema.attributes.items()
    return schema, {name: str(each.type).removeprefix("AttrType.") for name, each in declared}


def check_operands(schema: onnx.defs.OpSchema, given: Sequence[object]) -> None:
    """An omitted input is None."""
    if len(given) > schema.max_input:
        raise ValueError(f"it takes at most {schema.max_input} inputs, not {len(given)}")
    for position, formal in enumerate(schema.inputs):
        is_given = position < len(given) and given[position] is not None
        if formal.option == _REQUIRED and not is_given:
            raise ValueError(f"its input {formal.name} is missing")


def _wrong_opset(opset: int) -> ModelError:
    return ModelError(
        f"the model has opset {opset}; export it with one of {OLDEST_OPSET} to {NEWEST_OPSET}"
    )
