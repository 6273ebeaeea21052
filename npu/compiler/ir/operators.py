"""The ONNX operator of each node's origin, which a compiled model keeps for the profiler."""

import json
from collections.abc import Mapping

import msgspec

from npu.isa.storage import stcm

# By origin. That of a node in a branch, a loop or a function is `outer/inner`.
Operators = Mapping[str, str]


def encode(operators: Operators) -> bytes:
    return json.dumps(operators).encode()


def decode(data: bytes) -> dict[str, str]:
    try:
        return msgspec.json.decode(data, type=dict[str, str])
    except stcm.SIGNS_OF_DAMAGE:
        raise stcm.damaged("its list of operators is malformed") from None
