"""The NPCs divide any number of rows evenly, and keep their shares in L1."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import npu
from npu.compiler.lowering.host_costs import HOST_COSTS
from npu.hardware.spec import STCP920
from npu.isa.instructions import Copy, Matmul
from npu.isa.tile import Space
from tests.support.onnx_models import ModelBuilder, normal, oracle

ANY_SHARES = replace(HOST_COSTS, min_share_rows=1)


def check(model, feeds, spec=STCP920):
    """Gives the program, once it has given the right answer on both executors."""
    compiled = npu.compile(model)
    program = compiled.lower({}, spec, host=ANY_SHARES)
    (expected,) = oracle(model, feeds)
    for executor in ("jit", "reference"):
        session = npu.InferenceSession(replace(compiled, programs=(program,)), executor=executor)
        (actual,) = session.run(None, feeds)
        np.testing.assert_allclose(actual, expected, 0, 1e-5 * np.abs(expected).max())
    return program


def scopes(program):
    return [tensor.scope for group in program.groups for tensor in group.tensors]


def macs_by_npc(program):
    macs = Counter()
    for phase in program.phases:
        for npc, own in enumerate(phase.npcs):
            macs[npc] += sum(each.macs for each in own if isinstance(each, Matmul))
    return list(macs.values())


@pytest.mark.parametrize(("batch", "tokens"), [(1, 67), (3, 29), (5, 13), (7, 11), (16, 3)])
def test_shares_of_tokens_cross_sequences_and_have_one_broadcast_of_weights(batch, tokens):
    m = ModelBuilder()
    x = m.MatMul(m.input("x", [batch, tokens, 24]), normal(24, 64, scale=0.2))
    x = m.LayerNormalization(m.Add(x, normal(tokens, 64)), normal(64), normal(64, seed=1))
    x = m.Transpose(m.MatMul(x, normal(64, 96, scale=0.1)), perm=[0, 2, 1])
    program = check(m.build(x), {"x": normal(batch, tokens, 24)})
    assert scopes(program) == [Space.L1, Space.L1, Space.DDR]
    macs, per_row = macs_by_npc(program), 24 * 64 + 64 * 96
    assert len(macs) == STCP920.npcs_per_cluster
    assert max(macs) - min(macs) <= per_row
    loads = [x for x in program.instructions() if isinstance(x, Copy) and x.target.size == 64 * 96]
    assert [each.broadcast for each in loads] == [False, *[True] * len(macs)]


@pytest.mark.parametrize("seed", range(8))
def test_residual_blocks_compute_no_halo_twice(seed):
    rng = np.random.default_rng(seed)
    shape = [int(rng.integers(1, 10)), 3, 2 * int(rng.integers(7, 12)), int(rng.integers(5, 12))]
    m = ModelBuilder()
    x = m.Relu(m.Conv(m.input("x", shape), normal(32, 3, 1, 1)))
    narrow = m.Relu(m.Conv(x, normal(8, 32, 1, 1, scale=0.2)))
    narrow = m.Relu(m.Conv(narrow, normal(8, 8, 3, 3, scale=0.1), pads=[1] * 4))
    x = m.Relu(m.Add(m.Conv(narrow, normal(32, 8, 1, 1)), x))
    model = m.build(m.Conv(x, normal(4, 32, 1, 1), strides=[2, 2]))
    program = check(model, {"x": normal(*shape)})
    assert Space.L1 in scopes(program)
    assert program.totals.macs == npu.compile(model, level=1).lower({}, STCP920).totals.macs
