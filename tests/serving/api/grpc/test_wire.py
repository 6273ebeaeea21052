import numpy as np
import pytest
from google.protobuf.message import DecodeError

from npu.errors import InputError
from serving.api.kserve.grpc.codec import parse_request
from serving.api.kserve.grpc.protocol import METHODS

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
