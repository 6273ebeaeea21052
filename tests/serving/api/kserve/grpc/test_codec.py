import re

import numpy as np
import pytest

from npu.errors import InputError
from serving.api.kserve.grpc.codec import decode_request, encode_tensors
from serving.api.kserve.grpc.protocol import METHODS
from serving.core.request import InferRequest
from serving.errors import UnsupportedError


def decode(*inputs, raw=()):
    request = METHODS["ModelInfer"].request(inputs=inputs, raw_input_contents=raw)
    return decode_request(request).inputs


def entry(datatype, shape, **contents):
    return {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}


@pytest.mark.parametrize(
    ("datatype", "field", "expected"),
    [
        ("BOOL", "bool_contents", np.array([True, False])),
        ("INT8", "int_contents", np.int8([-128, 127])),
        ("INT16", "int_contents", np.int16([-32768, 32767])),
        ("INT32", "int_contents", np.int32([[1, 2, 3], [4, 5, 6]])),
        ("INT64", "int64_contents", np.int64([-(2**63), 2**63 - 1])),
        ("UINT8", "uint_contents", np.uint8([255])),
        ("UINT16", "uint_contents", np.uint16([65535])),
        ("UINT32", "uint_contents", np.uint32([2**32 - 1])),
        ("UINT64", "uint64_contents", np.uint64([2**64 - 1])),
        ("FP32", "fp32_contents", np.float32([0.1, np.nan, -np.inf])),
        ("FP64", "fp64_contents", np.array(0.1)),
        ("FP64", "fp64_contents", np.zeros((0, 3))),
    ],
)
def test_typed_values_arrive_exactly(datatype, field, expected):
    decoded = decode(entry(datatype, expected.shape, **{field: expected.ravel().tolist()}))
    np.testing.assert_array_equal(decoded["x"], expected, strict=True)


@pytest.mark.parametrize(
    "tensor", [np.arange(6).reshape(2, 3).T, np.array(1.5, np.float16), np.zeros((2, 0))]
)
def test_transposed_scalar_and_empty_tensors_survive_encoding(tensor):
    entries, raw = encode_tensors({"x": tensor})
    np.testing.assert_array_equal(decode(*entries, raw=raw)["x"], tensor, strict=True)


def test_any_byte_but_zero_becomes_a_proper_true():
    assert decode(entry("BOOL", [3]), raw=[b"\0\1\xff"])["x"].tobytes() == b"\0\1\1"


@pytest.mark.parametrize(
    ("inputs", "raw", "message"),
    [
        ([entry("BYTES", [1])], [b"a"], "the data ends in string 1"),
        ([entry("BYTES", [2])], [b"\0\0\0\0\2\0\0\0a"], "the data ends in string 2"),
        ([entry("BYTES", [1])], [b"\1\0\0\0ab"], "expected 5 bytes for BYTES [1], got 6"),
        (
            [entry("BYTES", [2], bytes_contents=[b"a"])],
            [],
            "expected 2 values for BYTES [2], got 1",
        ),
        ([entry("INT8", [-1])], [b"a"], "expected no negative size, got INT8 [-1]"),
        ([entry("INT8", [1] * 65)], [b"a"], "expected at most 64 dimensions, got 65"),
        ([entry("INT8", [2**32, 2**32])], [b""], f"product is at most {2**31}"),
        ([entry("INT8", [0, 2**62, 2**62])], [b""], f"product is at most {2**31}"),
        ([entry("INT8", [1])] * 2, [b"a", b"a"], 'input "x": expected it once'),
        ([entry("INT8", [1])], [b"a", b"a"], "for each of 1 inputs, got 2"),
        ([entry("INT8", [1], int_contents=[1])], [b"a"], "raw or typed contents, got both"),
        ([entry("INT8", [2], int_contents=[1])], [], "expected 2 values for INT8 [2], got 1"),
        ([entry("INT8", [2], int_contents=[1, 128])], [], "fit INT8, got 1 to 128"),
        ([entry("UINT16", [1], uint_contents=[65536])], [], "fit UINT16"),
        ([entry("INT8", [1], fp32_contents=[1])], [], "in int_contents, got fp32_contents"),
        ([entry("FP16", [1], fp32_contents=[1])], [], "only be sent in raw_input_contents"),
        ([entry("INT8", [0])] * 5000, [], "expected at most 4096 tensors, got 5000"),
    ],
)
def test_a_malformed_tensor_is_refused_with_what_was_expected(inputs, raw, message):
    with pytest.raises(InputError, match=re.escape(message)):
        decode(*inputs, raw=raw)


def test_an_input_in_shared_memory_is_refused_by_name():
    parameters = {"shared_memory_region": {"string_param": "images"}}
    with pytest.raises(UnsupportedError, match="shared_memory_region"):
        decode(entry("INT8", [1]) | {"parameters": parameters})


@pytest.mark.parametrize("field", ["int64_param", "uint64_param"])
def test_priority_timeout_and_classification_may_be_either_kind_of_integer(field):
    request = METHODS["ModelInfer"].request(
        parameters={"priority": {field: 2}, "timeout": {field: 1500}, "own": {"bool_param": True}},
        outputs=[{"name": "y", "parameters": {"classification": {field: 3}}}, {"name": "z"}],
    )
    assert decode_request(request) == InferRequest({}, {"y": 3, "z": 0}, 2, timeout_s=0.0015)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"priority": {"string_param": "high"}}, 'expected a count, got "high"'),
        ({"timeout": {"int64_param": -1}}, 'expected a count, got "-1"'),
        ({"timeout": {}}, '"timeout": expected a count'),
        ({str(key): {} for key in range(200)}, "expected at most 128 parameters, got 200"),
    ],
)
def test_a_malformed_parameter_is_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        decode_request(METHODS["ModelInfer"].request(parameters=parameters))


def test_each_element_of_a_bytes_tensor_follows_its_length():
    entries, raw = encode_tensors({"x": np.array([[b"ab", b""]], object)})
    assert entries == [{"name": "x", "datatype": "BYTES", "shape": (1, 2)}]
    assert raw == [b"\2\0\0\0ab\0\0\0\0"]
