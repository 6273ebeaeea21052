import pytest

from npu.errors import InputError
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


@pytest.mark.parametrize("name", [7, 2**64 - 1, "0"])
def test_a_sequence_is_named_by_a_number_or_by_text(name):
    sequence = infer_request({}, {"sequence_id": name, "sequence_end": True}, []).sequence
    assert (sequence.id, sequence.start, sequence.end) == (name, False, True)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("sequence_id", each) for each in (-1, 2**64, 1.5, True, [1], "x" * 257)),
        ("sequence_start", "false"),
        ("sequence_end", 1),
    ],
)
def test_a_wrong_parameter_of_a_sequence_is_refused(key, value):
    with pytest.raises(InputError, match=f'parameter "{key}": expected'):
        infer_request({}, {key: value}, [])


def test_a_tensor_belongs_to_no_sequence():
    with pytest.raises(UnsupportedError, match="not supported on a tensor"):
        infer_request({}, {}, [("y", {"sequence_id": 1})])
