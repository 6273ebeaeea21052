"""Bodies of the HTTP protocol, with no daemon."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import sampled_from

from npu.errors import InputError
from serving.api.compression import inflate
from serving.api.http.errors import STATUS_CODES
from serving.api.kserve.http.codec import decode_bare_request, decode_request
from serving.api.kserve.http.json_data import read_data, write_data
from serving.core.interface import TensorMetadata
from serving.core.tensors import DATATYPES, TensorHeader
from serving.errors import Outcome
from tests.support.serving.models import DTYPES


def decode(datatype, shape, data, request_id=""):
    entry = f'{{"name": "x", "datatype": "{datatype}", "shape": {shape}, "data": {data}}}'
    body = f'{{"id": {json.dumps(request_id)}, "inputs": [{entry}]}}'.encode()
    return decode_request(body, len(body))


def test_every_outcome_has_a_status_code():
    assert set(STATUS_CODES) == set(Outcome)


@given(
    arrays(sampled_from(list(DTYPES.values())), array_shapes(min_dims=0, min_side=0, max_side=3))
)
def test_any_tensor_survives_json_flat_or_nested(tensor):
    for data in (b"".join(write_data(tensor)).decode(), json.dumps(tensor.tolist(), indent=1)):
        request, _ = decode(DATATYPES[tensor.dtype], list(tensor.shape), data)
        np.testing.assert_array_equal(request.inputs["x"], tensor, strict=True)


def test_a_tensor_of_many_chunks_survives_json():
    tensor = np.random.default_rng(0).normal(size=(3000, 5, 2)).astype(np.float32)
    for data in (b"".join(write_data(tensor)), json.dumps(tensor.tolist()).encode()):
        np.testing.assert_array_equal(read_data(TensorHeader.of("x", tensor), data), tensor)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_body_means_the_same_however_an_editor_saved_it(encoding, newline):
    entry = {"name": "图像", "datatype": "FP32", "shape": [2, 1], "data": [[1.5], [-np.inf]]}
    text = json.dumps({"inputs": [entry]}, indent="\t", ensure_ascii=False) + "\n \n"
    body = text.replace("\n", newline).encode(encoding)
    assert decode_request(body, len(body))[0].inputs["图像"].tolist() == entry["data"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b'{"inputs": [],}', "trailing comma"),
        (b'// A request.\n{"inputs": []}', r"invalid character \(byte 0\)"),
        ('{"inputs": [], "id": "café"}'.encode("cp1252"), "(?i)utf-8"),
        *(('{"inputs": []}'.encode(x), "in UTF-8") for x in ("utf-16", "utf-16-le", "utf-32")),
    ],
)
def test_a_body_that_is_nearly_json_is_refused_with_the_cause(body, cause):
    with pytest.raises(InputError, match=cause):
        decode_request(body, len(body))


def test_null_is_a_field_that_was_not_set():
    entry = {"name": "x", "datatype": "INT8", "shape": [1], "parameters": {"binary_data_size": 1}}
    unset = dict.fromkeys(["id", "outputs", "parameters"])
    text = json.dumps({"inputs": [entry | {"data": None}], **unset}).encode()
    assert decode_request(text + b"\7", len(text))[0].inputs["x"].tolist() == [7]


def test_no_word_is_cut_in_a_long_list_of_them():
    words = ["NaN", '"Infinity"', "-Infinity", "1", '"-Infinity"', *["-Infinity"] * 500] * 300
    request, _ = decode("FP32", [len(words)], f"[{','.join(words)}]")
    np.testing.assert_array_equal(request.inputs["x"], [float(x.strip('"')) for x in words])


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"outputs": [{"name": "y"}] * 4097}, "at most 4096 tensors, got 4097"),
        ({"parameters": dict.fromkeys(range(129))}, "at most 128 parameters, got 129"),
    ],
)
def test_tensors_and_parameters_are_limited_as_on_grpc(fields, problem):
    body = json.dumps({"inputs": [], **fields}).encode()
    with pytest.raises(InputError, match=problem):
        decode_request(body, len(body))


def test_the_word_nan_is_a_number_only_outside_strings():
    request, form = decode("FP32", [2], '[NaN, "-Infinity"]', 'a \\" NaN')
    np.testing.assert_array_equal(request.inputs["x"], [np.nan, -np.inf])
    assert form.id == 'a \\" NaN'


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "problem"),
    [
        ("INT32", [2], "[1, 1.5]", "expected INT32 values, got 1.5"),
        ("INT32", [1], "[true]", "expected INT32 values, got true"),
        ("INT64", [1], "[NaN]", 'expected INT64 values, got "NaN"'),
        ("BOOL", [1], "[1]", "expected BOOL values, got 1"),
        ("FP32", [1], '["1"]', 'expected FP32 values, got "1"'),
        ("FP32", [1], "[null]", "expected FP32 values, got null"),
        ("FP32", [1], '[{"a": 1}]', 'expected FP32 values, got {"a": 1}'),
        ("UINT8", [2], "[-1, 256]", "expected values that fit UINT8, got -1 to 256"),
        ("UINT64", [1], f"[{2**64}]", f"{2**64}"),
        ("FP16", [2], "[1, 70000]", "expected values that fit FP16, got 70000"),
        ("FP32", [1], "[1e39]", "expected values that fit FP32, got 1e+39"),
        ("FP64", [1], "[1e999]", "expected FP64 values, got 1e999"),
        ("FP32", [2, 2], "[1, 2, 3]", "expected 4 values for FP32 [2,2], got 3"),
        ("FP32", [2**40, 2**40], "[1]", f"product is at most {2**31}"),
        ("FP32", [2, 2], "[[1, 2, 3], [4]]", "nested as FP32 [2,2], got [[1, 2, 3], [4]]"),
        ("FP32", [2, 1], "[[1], []]", "expected 2 values for FP32 [2,1], got 1"),
        ("FP32", [3, 1], "[[1], [], [2, 3]]", "got [[1], [], [2, 3]]"),
        ("FP32", [2**30, 0], "[[]]", "nested as"),
        ("FP32", [1], "[[[1]]]", "nested as FP32 [1], got [[[1]]]"),
        pytest.param("FP32", [1], "[" * 100_000 + "]" * 100_000, "too deeply", id="deep"),
        ("FP32", [1.5], "[1]", "Expected `int`, got `float` - at `$.inputs[0].shape[0]`"),
        ("BYTES", [1], "[1]", "expected BYTES values, which are strings, got [1]"),
        ("BYTES", [2], '["a"]', "expected 2 values for BYTES [2], got 1"),
        ("BYTES", [2, 2], '[["a"], ["b", "c", "d"]]', "flat or nested as BYTES [2,2]"),
        ("BF16", [1], "[1]", "BF16 can only be sent as binary data"),
    ],
)
def test_json_data_is_refused_with_what_was_expected_and_what_came(datatype, shape, data, problem):
    with pytest.raises(InputError) as refusal:
        decode(datatype, shape, data)
    assert problem in str(refusal.value)


@pytest.mark.parametrize(
    ("fields", "blob", "problem"),
    [
        ({}, b"", "got neither"),
        ({"data": [1], "parameters": {"binary_data_size": 1}}, b"a", "got both"),
        ({"parameters": {"binary_data_size": -1}}, b"a", 'got "-1"'),
        ({"parameters": {"binary_data_size": 2}}, b"a", "expected 2 bytes after the JSON, got 1"),
        ({"parameters": {"binary_data_size": 2}}, b"ab", r"expected 1 bytes for INT8 \[1\], got 2"),
        ({"parameters": {"binary_data_size": 1}}, b"abc", "got 2 more bytes"),
    ],
)
def test_binary_data_must_add_up(fields, blob, problem):
    text = json.dumps({"inputs": [{"name": "x", "datatype": "INT8", "shape": [1], **fields}]})
    with pytest.raises(InputError, match=problem):
        decode_request(text.encode() + blob, len(text))


@pytest.mark.parametrize(
    ("declared", "shape"), [([2, 3], (2, 3)), ([-1, 3], (2, 3)), ([-1, -1], (1, 6))]
)
def test_a_bare_body_takes_its_shape_from_the_model(declared, shape):
    request, _ = decode_bare_request(bytes(24), [TensorMetadata("x", "FP32", tuple(declared))])
    assert request.inputs["x"].shape == shape


@pytest.mark.parametrize("size", [0, 1000, 2**18, 2**20 + 1])
def test_inflation_reports_its_growth(size):
    sizes = [0]
    assert inflate(gzip.compress(bytes(size)), "gzip", sizes.append) == bytes(size)
    assert sizes[-1] == size
    assert max(np.diff(sizes), default=0) <= 2**18


@pytest.mark.parametrize(
    "body",
    [b"plain", gzip.compress(b"a")[:-1], gzip.compress(b"a") + b"b"],
    ids=["plain", "cut", "trailing"],  # The bytes hold the time, which differs between workers.
)
def test_a_damaged_stream_is_the_callers_mistake(body):
    with pytest.raises(InputError, match="gzip"):
        inflate(body, "gzip", lambda _: None)


PADDING = "a" * 700_000  # With data as long, the arrays are taken out before the rest is parsed.


@pytest.mark.parametrize("shape", [(120_000,), (40_000, 3), (2, 30_000, 1, 2)])
def test_long_arrays_mean_what_short_ones_do(shape):
    tensor = np.random.default_rng(0).choice(np.float32([0.25, -1e-3, np.nan, -np.inf]), shape)
    request, form = decode("FP32", list(shape), json.dumps(tensor.tolist()), PADDING + '"data":[')
    np.testing.assert_array_equal(request.inputs["x"], tensor, strict=True)
    assert form.id == PADDING + '"data":['


@pytest.mark.parametrize("row", ["[1]2", "1[2]", "[1,]", "[]", "[1]]", "[[1]", '["1"]', "[1 2]"])
def test_a_long_array_that_is_malformed_anywhere_is_refused(row):
    rows = "[1]," * 100_000
    with pytest.raises(InputError):
        decode("INT8", [200_001, 1], f"[{rows}{row},{rows[:-1]}]", PADDING)
