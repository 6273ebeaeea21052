"""Encoders of categories. A string is its index in the model's vocabulary, like any integer."""

from typing import NamedTuple

import numpy as np
import onnx

from npu.compiler.frontend.common.indices import checked_indices, rows_at
from npu.compiler.frontend.context import Context, Strings, operator
from npu.compiler.frontend.ops.classical.attributes import check_length, floats, integers
from npu.compiler.frontend.ops.classical.keys import positions_in
from npu.compiler.ir.graph import Node
from npu.isa.dtypes import Array, DType


class _Items(NamedTuple):
    array: Array
    are_strings: bool = False

    @property
    def type_name(self) -> str:
        return "strings" if self.are_strings else DType.of(self.array).name


def _strings(b: Context, name: str) -> _Items:
    return _Items(b.string_indices(b.attribute(name, [])), True)


def _tensor(b: Context, name: str) -> _Items:
    if (proto := b.attribute(name)) is None:
        return _Items(np.zeros(0))
    values = np.ravel(np.asarray(b.import_tensor(proto).data))
    return _Items(values, proto.data_type == onnx.TensorProto.STRING)


def _one_list(b: Context, role: str) -> _Items:
    """The keys or the values, from whichever attribute has them."""
    lists = [
        _strings(b, f"{role}_strings"),
        _Items(integers(b, f"{role}_int64s")),
        _Items(floats(b, f"{role}_floats").astype(np.float32)),
        _tensor(b, f"{role}_tensor"),
    ]
    if len(given := [each for each in lists if len(each.array)]) != 1:
        raise ValueError(f"it needs exactly one of {role}_strings, _int64s, _floats and _tensor")
    return given[0]


def _default(b: Context, values: _Items) -> Array:
    text, number = b.attribute("default_string", "_Unused"), b.attribute("default_int64", -1)
    real, given = b.attribute("default_float", -0.0), _tensor(b, "default_tensor")
    if len(given.array):
        if len(given.array) > 1 or given.type_name != values.type_name:
            raise ValueError("default_tensor must be one value of the values' type")
        return given.array
    if values.are_strings:
        return b.string_indices([text])
    return np.array([real if values.array.dtype.kind == "f" else number]).astype(values.array.dtype)


def _mapped(b: Context, x: Node, keys: _Items, values: _Items) -> Node | Strings:
    """Of repeated keys, the first counts."""
    check_length("the list of values", len(values.array), len(keys.array))
    if keys.are_strings != b.is_string(0) or DType.of(keys.array) is not x.dtype:
        given = "strings" if b.is_string(0) else x.dtype.name
        raise ValueError(f"its keys are {keys.type_name}, but its input is {given}")
    table = np.concatenate([values.array, _default(b, values)])
    found = rows_at(b, b.constant(table, DType.of(table)), positions_in(b, x, keys.array))
    return Strings(found) if values.are_strings else found


def _mapped_either_way(b: Context, x: Node, texts: _Items, numbers: Array) -> Node | Strings:
    """Strings to integers, or integers to strings. Of repeated keys, the last counts."""
    sides = [_Items(texts.array[::-1], True), _Items(numbers[::-1])]
    return _mapped(b, x, *(sides if b.is_string(0) else reversed(sides)))


@operator("ai.onnx.ml.LabelEncoder", strings=True)
def label_encoder(b: Context, x: Node) -> Node | Strings:
    if b.domain_opset > 1:
        return _mapped(b, x, _one_list(b, "keys"), _one_list(b, "values"))
    classes = _strings(b, "classes_strings")
    return _mapped_either_way(b, x, classes, np.arange(len(classes.array)))


@operator("ai.onnx.ml.CategoryMapper", strings=True)
def category_mapper(b: Context, x: Node) -> Node | Strings:
    texts = _strings(b, "cats_strings")
    return _mapped_either_way(b, x, texts, integers(b, "cats_int64s", len(texts.array)))


@operator("ai.onnx.ml.OneHotEncoder", strings=True)
def one_hot_encoder(b: Context, x: Node) -> Node:
    """An unknown category gives zeros or, without `zeros`, fails the run."""
    texts, numbers = _strings(b, "cats_strings").array, integers(b, "cats_int64s")
    categories, others = (texts, numbers) if b.is_string(0) else (numbers, texts)
    if len(others) or not len(categories):
        raise ValueError("it needs cats_strings for an input of strings, and else cats_int64s")
    count = len(categories)
    from_end = positions_in(b, _integer_categories(b, x), categories[::-1])
    if not b.attribute("zeros", 1):
        from_end = checked_indices(b, from_end, count)
    columns = b.constant(np.arange(count)[::-1], from_end.dtype)
    return b.cast(b.apply("eq", b.reshape(from_end, (*x.shape, 1)), columns), DType.FP32)


def _integer_categories(b: Context, x: Node) -> Node:
    """A cast makes NaN zero, which is often a category. It must be the least integer, as on x86.

    skl2onnx casts a column of floats itself, just before the encoder.
    """
    given, whole = x.inputs[0] if x.function == "cast" else x, b.cast(x, DType.INT64)
    if given.dtype.kind != "f":
        return whole
    return b.apply("select", b.apply("eq", given, given), whole, np.iinfo(np.int64).min)
