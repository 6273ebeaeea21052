"""A gather of single elements has a fast path, which must hand over at any position."""

import numpy as np
import pytest

import npu
from npu.errors import InputError
from tests.support.onnx_models import ModelBuilder


@pytest.mark.parametrize(
    ("dtype", "index_type"), [(np.uint8, np.int64), (np.float32, np.int32), (np.int64, np.int32)]
)
def test_a_negative_or_bad_index_at_each_position(dtype, index_type):
    m, table = ModelBuilder(), np.arange(3, 60, 3).astype(dtype)
    session = npu.InferenceSession(m.build(m.Gather(table, m.input("ids", ["n"], index_type))))
    for position in range(len(table)):
        ids = np.random.default_rng(position).permutation(len(table)).astype(index_type)
        ids[position] -= len(table)
        np.testing.assert_array_equal(session.run(None, {"ids": ids})[0], table[ids], strict=True)
        for bad in (len(table), -len(table) - 1):
            ids[position] = bad
            with pytest.raises(InputError, match=f"index {bad} is out of range"):
                session.run(None, {"ids": ids})
