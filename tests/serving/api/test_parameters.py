import pytest

from serving.api.kserve.parameters import infer_request
from serving.core.request import InferRequest
from serving.errors import UnsupportedError


@pytest.mark.parametrize(
    "parameters",
    [
        {"sequence_id": 0, "sequence_start": False, "sequence_end": False},
        {"sequence_id": ""},
        {"sequence_length": 128},
    ],
)
def test_a_request_outside_any_sequence_is_taken(parameters):
    assert infer_request({}, parameters, []) == InferRequest({})


@pytest.mark.parametrize(
    ("key", "value"),
    [("sequence_id", 7), ("sequence_id", "0"), ("sequence_start", True), ("sequence_end", True)],
)
def test_a_request_of_a_sequence_is_refused(key, value):
    with pytest.raises(UnsupportedError, match=f'"{key}" is not supported'):
        infer_request({}, {key: value}, [])
