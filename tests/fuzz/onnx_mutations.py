"""Ways to spoil an ONNX model. Each takes the model, its inputs by name, and a `random.Random`."""

import math

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from npu.compiler.frontend.catalogue import NEWEST_OPSET, expandable
from npu.compiler.frontend.context import OPERATORS
from npu.isa.dtypes import DType

WEIGHTS_FILE = "weights.bin"
_SMALL = [0, 0, 1, 1, -1, -1, 2, 2, -2, 3, 4, 5, 7, -7, 33]
_LARGE = [1000, 2**16, 10**6, 2**31 - 1, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]
_FLOATS = [0.0, -0.0, -1.0, 0.5, 2.0, 1e-30, 1e4, 1e9, 3e38, -3e38, math.inf, -math.inf, math.nan]
_WORDS = ["", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", "linear", "cubic", "nearest", "add"]
_WORDS += ["reflect", "edge", "wrap", "max", "none", "reverse", "bidirectional", "ii->i", "...,..."]
_WORDS += ["tf_crop_and_resize", "align_corners", "not_larger", "Tanh", "\x1b[2J", "名"]
_NAMES = sorted({*OPERATORS, *expandable(), "StringSplit", "Nothing", ""})
# An operator, its operands with None for the tensor that it takes over, and its attributes.
_INTERPOSED = [
    *((name, [None], {}) for name in ("Abs", "Transpose", "Squeeze", "Shape", "Softmax", "Unique")),
    *((name, [None, None], {}) for name in ("Add", "Max", "MatMul")),
    ("ReduceMax", [None], {}),
    ("Concat", [None, None], {"axis": -1}),
    ("Expand", [None, [1]], {}),
    *(("Expand", [None, shape], {}) for shape in ([3, 1], [2**16], [2**31], [2**40, 1])),
    ("Slice", [None, [-1], [-99], [0], [-1]], {}),
    ("Slice", [None, [1], [1], [-1]], {}),
    ("CumSum", [None, 0], {}),
    ("Compress", [None, [True]], {"axis": 0}),
    ("Cast", [None], {"to": TensorProto.FLOAT16}),
]
_TYPES = [each.numpy for each in DType]


def _integer(rng):
    return rng.choice(_LARGE if rng.random() < 0.3 else _SMALL)


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _bodies(model):
    return [each for root in (model.graph, *model.functions) for each in _graphs(root)]


def _nodes(model):
    return [node for body in _bodies(model) for node in body.node]


def _tensors(model):
    stored = [x for body in _bodies(model) for x in getattr(body, "initializer", ())]
    return stored + [x.t for node in _nodes(model) for x in node.attribute if x.HasField("t")]


def _edit(items, new, rng):
    """Replace, insert or remove one, or make all alike."""
    values, place = list(items), rng.randrange(len(items) + 1)
    how = rng.choice(["replace"] * 5 + ["insert", "remove", "fill"])
    if how == "fill":
        values = [new] * len(values)
    elif how == "replace" and values:
        values[place - 1] = new
    else:
        values[place : place + (how == "remove")] = [new] * (how != "remove")
    items[:] = values


def _spoiled(array, rng):
    """With another type, another shape or other values."""
    how = rng.choice(["type", "shape", "shape", "value", "value", "value"])
    with np.errstate(all="ignore"):
        if how == "type":
            return array.astype(rng.choice(_TYPES))
        if how == "shape" or not array.size:
            shape = list(array.shape)
            _edit(shape, rng.choice([0, 1, 1, 2, 3, 33]), rng)
            if array.dtype.hasobject and not array.size:  # NumPy would fill it with numbers.
                return np.full(shape, "", object)
            return np.resize(array, shape) if math.prod(shape) < 10**5 else array
        choices = {"f": _FLOATS, "O": _WORDS}.get(array.dtype.kind)
        value = np.array(rng.choice(choices) if choices else _integer(rng))
        array = array.copy()
        array.flat[rng.choice([rng.randrange(array.size), slice(None)])] = value.astype(
            array.dtype
        )[()]
        return array


def _declare(info, array):
    code = helper.np_dtype_to_tensor_dtype(array.dtype)
    info.CopyFrom(helper.make_tensor_value_info(info.name, code, array.shape))


def fix_inputs(model, feeds, rng):
    """As constants they are folded, and give shapes while the model is compiled."""
    for name in list(feeds)[rng.choice([0, 1, 1, 1]) :]:
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))


def free_lengths(model, feeds, rng):
    for number, info in enumerate(model.graph.input):
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if rng.random() < 0.6:
                dim.dim_param = rng.choice([f"n{number}_{axis}", f"n{dim.dim_value}", "?"])


def move_into_function(model, feeds, rng):
    graph, name = model.graph, rng.choice(["F", "G"])
    inputs = list(dict.fromkeys(each.name for each in (*graph.input, *graph.initializer)))
    outputs = [each.name for each in graph.output]
    call = helper.make_node(name, inputs, outputs, domain="local")
    for attribute in graph.node[0].attribute:
        call.attribute.append(attribute)
        attribute.ref_attr_name = attribute.name
    body = helper.make_function("local", name, inputs, outputs, graph.node, model.opset_import)
    model.functions.append(body)
    del graph.node[:]
    graph.node.append(call)


def move_into_subgraph(model, feeds, rng):
    graph, outputs = model.graph, [each.name for each in model.graph.output]
    body = helper.make_graph(graph.node, "body", [], graph.output)
    if rng.random() < 0.5:
        name, value = "condition", np.array(True)
        node = helper.make_node("If", [name], outputs, then_branch=body, else_branch=body)
    else:
        name, value = "trips", np.array(rng.choice([0, 2]))
        body.input.extend(onnx.ValueInfoProto(name=each) for each in ("trip", "goes_on"))
        body.output.insert(0, onnx.ValueInfoProto(name="goes_on"))
        node = helper.make_node("Loop", [name, ""], outputs, body=body)
    feeds[name] = value
    _declare(graph.input.add(name=name), value)
    del graph.node[:]
    graph.node.append(node)


def change_attribute(model, feeds, rng):
    """One that the node has, or that its operator could have."""
    node = rng.choice(_nodes(model))
    if onnx.defs.has(node.op_type) and (not node.attribute or rng.random() < 0.4):
        declared = onnx.defs.get_schema(node.op_type).attributes
        name = rng.choice(sorted(declared) or ["axis"])
        attribute = node.attribute.add(name=name, type=int(declared[name].type) if declared else 2)
        attribute.ints[:] = [1] * rng.choice([1, 2, 2, 4])
    else:
        attribute = rng.choice(node.attribute)
    if rng.random() < 0.05:
        attribute.type = rng.choice(AttributeProto.AttributeType.values())
    attribute.i, attribute.f = _integer(rng), rng.choice(_FLOATS)
    attribute.s = rng.choice(_WORDS).encode()
    _edit(attribute.ints, attribute.i, rng)
    _edit(attribute.floats, attribute.f, rng)
    _edit(attribute.strings, attribute.s, rng)


def drop_attribute(model, feeds, rng):
    attributes = rng.choice(_nodes(model)).attribute
    attributes.remove(rng.choice(attributes))


def change_input(model, feeds, rng):
    info = rng.choice([each for each in model.graph.input if each.name in feeds])
    old = feeds[info.name]
    new = feeds[info.name] = _spoiled(old, rng)
    if (new.dtype, new.ndim) != (old.dtype, old.ndim) or rng.random() < 0.7:
        _declare(info, new)


def change_constant(model, feeds, rng):
    tensor = rng.choice(_tensors(model))
    tensor.CopyFrom(
        numpy_helper.from_array(_spoiled(numpy_helper.to_array(tensor), rng), tensor.name)
    )


def misdescribe_constant(model, feeds, rng):
    tensor = rng.choice(_tensors(model))
    if rng.random() < 0.5:
        _edit(tensor.dims, _integer(rng), rng)
    else:
        tensor.data_type = rng.randrange(-1, 30)


def change_declaration(model, feeds, rng):
    declared = rng.choice([*model.graph.input, *model.graph.input, *model.graph.output]).type
    if rng.random() < 0.2:
        declared.tensor_type.elem_type = rng.randrange(-1, 30)
    elif rng.random() < 0.1:
        declared.tensor_type.ClearField("shape")
    else:
        rng.choice(declared.tensor_type.shape.dim).dim_value = _integer(rng)


def rewire(model, feeds, rng):
    names = ["", "nothing", *(x for node in _nodes(model) for x in (*node.input, *node.output))]
    node = rng.choice(_nodes(model))
    if rng.random() < 0.1:
        rng.choice(model.graph.output).name = rng.choice(names)
    else:
        _edit(rng.choice([node.input, node.input, node.output]), rng.choice(names), rng)


def interpose(model, feeds, rng):
    """A node between two others, so that operators meet views, fusion and lengths from data."""
    nodes = rng.choice(_bodies(model)).node
    place = rng.randrange(len(nodes))
    is_after = rng.random() < 0.4
    names = nodes[place].output if is_after else nodes[place].input
    position, (op_type, operands, attributes) = rng.randrange(len(names)), rng.choice(_INTERPOSED)
    old, new = names[position], f"v{rng.getrandbits(32)}"
    source, names[position], target = (new, new, old) if is_after else (old, new, new)
    inputs = [source if each is None else f"{new}.{n}" for n, each in enumerate(operands)]
    for name, value in zip(inputs, operands, strict=True):
        if value is not None:
            model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    nodes.insert(place + is_after, helper.make_node(op_type, inputs, [target], **attributes))


def move_node(model, feeds, rng):
    nodes = rng.choice(_bodies(model)).node
    nodes.insert(rng.randrange(len(nodes) + 1), rng.choice(_nodes(model)))
    if rng.random() < 0.5:
        nodes.remove(rng.choice(nodes))


def rename_operator(model, feeds, rng):
    """A function may come to call itself."""
    local = [f"{each.domain}.{each.name}" for each in model.functions]
    node, name = rng.choice(_nodes(model)), rng.choice(rng.choice([_NAMES, local or _NAMES]))
    node.domain, _, node.op_type = name.rpartition(".")
    if rng.random() < 0.8:
        del node.attribute[:]


def change_opset(model, feeds, rng):
    imports = rng.choice([model, *model.functions]).opset_import
    rng.choice(imports).version = rng.choice([*range(NEWEST_OPSET + 2), _integer(rng)])


def make_external(model, feeds, rng):
    """Its data is whatever `WEIGHTS_FILE` has."""
    tensor = rng.choice(_tensors(model))
    entries = {"location": WEIGHTS_FILE, "offset": 0, "length": len(tensor.raw_data)}
    odd = [_integer(rng), _integer(rng), "", ".", "absent", "a\0", "x" * 5000]
    entries[rng.choice([*entries, "checksum", "basepath"])] = rng.choice(odd)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


# These leave a model valid. Each comes with its chance.
_FORMS = {fix_inputs: 0.5, free_lengths: 0.4, move_into_function: 0.1, move_into_subgraph: 0.1}
_SPOILERS = {
    change_attribute: 8,
    change_input: 6,
    change_constant: 6,
    interpose: 6,
    rename_operator: 3,
    rewire: 2,
    change_declaration: 4,
    change_opset: 1,
    drop_attribute: 1,
    misdescribe_constant: 1,
    move_node: 1,
    make_external: 0.5,
}


def mutated(original, feeds, rng):
    """The bytes of a spoiled copy, and the inputs to try on it."""
    model, feeds = onnx.ModelProto.FromString(original), dict(feeds)
    for change, chance in _FORMS.items():
        if rng.random() < chance:
            change(model, feeds, rng)
    if rng.random() < 0.1:
        data = bytearray(model.SerializeToString())
        for _ in range(rng.choice([1, 1, 3])):
            data[rng.randrange(len(data))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
        return bytes(data), feeds
    left = rng.choice([1, 1, 1, 2, 2, 4])
    while left:
        try:
            rng.choices(list(_SPOILERS), _SPOILERS.values())[0](model, feeds, rng)
        except (IndexError, KeyError, TypeError, ValueError, onnx.checker.ValidationError):
            continue  # The model has nothing of that kind, or it is spoiled already.
        left -= 1
    return model.SerializeToString(), feeds
