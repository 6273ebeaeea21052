"""The operators that prepare features, and the encoders of categories."""

import numpy as np
import pytest
from onnx import helper

import npu
from npu.errors import InputError, ModelError
from tests.support.classical import check, one_node, single_threaded, tensor
from tests.support.onnx_models import ModelBuilder, normal

X = np.array([[1, -2, 3], [0, 0, 0], [-4, -1, -2], [7, 0, 2]])
WORDS = np.array([["b", "", "é"], ["unseen", "a", "b"]], object)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_scaler_and_normaliser(dtype):
    x = X.astype(dtype)
    check(one_node("Scaler", x, offset=[1.0, 2.0, 0.5], scale=[0.5, -1.0, 3.0]), x)
    check(one_node("Normalizer", x, norm="L2"), x)


@pytest.mark.parametrize("norm", ["MAX", "L1"])
def test_normaliser_of_rows_and_of_a_vector(norm):
    for x in (np.array([*X, [1, np.nan, 2]], np.float32), normal(5)):
        check(one_node("Normalizer", x, norm=norm), x)


def test_binariser():
    x = X.astype(np.float32)
    check(one_node("Binarizer", x, threshold=1.0), x)


@pytest.mark.parametrize(
    ("x", "attributes"),
    [
        (
            np.where(X < 0, np.nan, X).astype(np.float32),
            {"imputed_value_floats": [5.0, 6.0, 7.0], "replaced_value_float": np.nan},
        ),
        (X.astype(np.float32), {"imputed_value_floats": [5.0], "replaced_value_float": 0.0}),
        (X, {"imputed_value_int64s": [5, 6, 2**60], "replaced_value_int64": -2}),
    ],
)
def test_imputer(x, attributes):
    check(one_node("Imputer", x, **attributes), x)


@pytest.mark.parametrize("indices", [[1], [[2, 0], [0, 1]]])
@pytest.mark.parametrize("x", [X, normal(3), normal(2, 2, 3), WORDS])
def test_array_feature_extractor(x, indices):
    check(one_node("ArrayFeatureExtractor", x, indices), x)


def test_feature_vectoriser_cuts_and_pads():
    m, x = ModelBuilder(), X.astype(np.int32)
    name = m.input("x", ["rows", 3], x.dtype)
    y = m.FeatureVectorizer(name, name, name, inputdimensions=[2, 5, 3], domain="ai.onnx.ml")
    model = m.build(y)
    model.graph.output[0].type.tensor_type.elem_type = 1
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    check(model, x)


@pytest.mark.parametrize(
    ("x", "categories"),
    [
        (X, {"cats_int64s": [3, -2, 0, 3]}),
        ((X * 1.2).astype(np.float32), {"cats_int64s": np.arange(-3, 200)}),
        (WORDS, {"cats_strings": ["é", "b", "a"]}),
    ],
)
def test_one_hot_encoder(x, categories):
    check(one_node("OneHotEncoder", x, **categories), x)


def test_nan_is_not_the_category_zero():
    x = np.float32([[np.nan, 0]])
    session = npu.InferenceSession(one_node("OneHotEncoder", x, cats_int64s=[0, 1]))
    assert session.run(None, {"x": x})[0].tolist() == [[[0, 0], [1, 0]]]


def test_an_unknown_category_can_fail_the_run():
    model = one_node("OneHotEncoder", WORDS, cats_strings=["é", "b", ""], zeros=0)
    check(model, WORDS[:1])
    with pytest.raises(InputError, match="onehotencoder0"):
        npu.InferenceSession(model).run(None, {"x": WORDS})


@pytest.mark.parametrize("x", [X, WORDS])
def test_the_encoders_that_map_either_way(x):
    words = ["a", "é", "b", "a"]
    check(one_node("CategoryMapper", x, cats_strings=words, cats_int64s=[3, -2, 0, 0]), x)
    defaults = {"default_int64": 9, "default_string": "other"}
    check(one_node("LabelEncoder", x, version=1, classes_strings=words, **defaults), x)


KEYS = {
    "strings": (WORDS, ["a", "é", "", "a"]),
    "int64s": (X, [3, -2, 0, 3]),
    "floats": (np.array([np.nan, -0.0, 0.1, 0.2, np.inf], np.float32), [0.0, np.nan, 0.1, 5.0]),
}


@pytest.mark.parametrize("values", KEYS)
@pytest.mark.parametrize("keys", KEYS)
def test_label_encoder(keys, values):
    x, lists = KEYS[keys][0], {f"keys_{keys}": KEYS[keys][1], f"values_{values}": KEYS[values][1]}
    check(one_node("LabelEncoder", x, version=4 if keys == "floats" else 2, **lists), x)


@pytest.mark.parametrize("count", [1, 64, 65, 127, 1000])
def test_label_encoder_finds_any_key_of_a_tensor(count):
    random = np.random.default_rng(count)
    keys = random.normal(size=count)
    x = np.concatenate([keys, np.nextafter(keys, 9), [-np.inf, np.nan]])
    lists = {
        "keys_tensor": tensor(keys, np.float64),
        "values_tensor": tensor(range(count), np.int64),
        "default_tensor": tensor([-7], np.int64),
    }
    model = one_node("LabelEncoder", x, version=4, **lists)
    assert single_threaded(model).run(None, {"x": x})[0][-1] == -7
    check(model, x)


@pytest.mark.parametrize(
    ("op_type", "attributes", "message"),
    [
        ("Scaler", {"scale": [1.0, 2.0]}, "scale must have 1 or 3 values, not 2"),
        ("Imputer", {"imputed_value_floats": [1.0]}, "imputed_value_int64s must have 1 or 3"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "cats_strings for an input of strings"),
        ("CategoryMapper", {"cats_strings": ["a"]}, "cats_int64s must have 1 values"),
        ("LabelEncoder", {"keys_strings": ["a"], "values_int64s": [1]}, "its keys are strings"),
        ("LabelEncoder", {"keys_int64s": [1, 2], "values_int64s": [1]}, "must have 2 values"),
        ("LabelEncoder", {"keys_int64s": [1]}, "exactly one of values_strings"),
        ("FeatureVectorizer", {"inputdimensions": [1, 2]}, "inputdimensions must have 1 values"),
        ("FeatureVectorizer", {"inputdimensions": [-1]}, "not a usable shape"),
    ],
)
def test_malformed_attributes_are_rejected(op_type, attributes, message):
    with pytest.raises(ModelError, match=message):
        npu.compile(one_node(op_type, X, **attributes))
