import numpy as np
import pytest
from google.protobuf.message import DecodeError

from npu.errors import InputError
from serving.api.kserve.grpc.codec import decode_request, parse_request
from serving.api.kserve.grpc.protocol import METHODS
from serving.api.kserve.grpc.wire import field_header

REQUEST = METHODS["ModelInfer"].request
CONTENTS = [b"a" * 40_000, b"", b"bc"]
DATA = REQUEST(
    model_name="m", inputs=[{"name": "x"}], raw_input_contents=CONTENTS
).SerializeToString()


def test_large_contents_are_not_copied():
    fields, (_, contents, _) = parse_request(DATA)
    assert (fields.model_name, contents) == ("m", CONTENTS)
    assert all(each.obj is DATA for each in contents)


def test_damaged_messages_mean_what_they_mean_to_protobuf():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        damaged = bytearray(DATA[: len(DATA) - rng.integers(2)])
        damaged[rng.integers(-8, 14)] = rng.integers(256)
        try:
            expected = REQUEST.FromString(bytes(damaged))
        except DecodeError:
            with pytest.raises(InputError):
                parse_request(bytes(damaged))
        else:
            fields, (_, contents, _) = parse_request(bytes(damaged))
            fields.raw_input_contents.extend(map(bytes, contents))
            assert fields == expected


@pytest.mark.parametrize(
    ("datatype", "field", "dtype"),
    [
        ("INT64", "int64_contents", np.int64),
        ("INT8", "int_contents", np.int8),
        ("FP64", "fp64_contents", np.float64),
    ],
)
def test_typed_values_survive_being_read_in_chunks(datatype, field, dtype):
    rng = np.random.default_rng(0)
    values = (rng.integers(-(2**63), 2**63, 30_000) >> rng.integers(64, size=30_000)).astype(dtype)
    entry = {"datatype": datatype, "shape": [30_000], "contents": {field: values.tolist()}}
    data = REQUEST(inputs=[entry | {"name": name} for name in "xy"]).SerializeToString()
    for tensor in decode_request(*parse_request(data)).inputs.values():
        np.testing.assert_array_equal(tensor, values, strict=True)
    data = REQUEST(inputs=[entry | {"shape": [29_999]}]).SerializeToString()
    with pytest.raises(InputError, match=r"expected 29999 values .* got 30000"):
        decode_request(*parse_request(data))


def test_typed_values_need_not_be_packed():
    (entry,) = REQUEST(inputs=[{"name": "x", "datatype": "INT32", "shape": [20_000]}]).inputs
    contents = b"\x10\x07" * 20_000
    entry = entry.SerializeToString() + field_header(5, len(contents)) + contents
    request = decode_request(*parse_request(field_header(5, len(entry)) + entry))
    assert request.inputs["x"].tolist() == [7] * 20_000
