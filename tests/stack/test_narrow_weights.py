"""Weights of 2 to 16 bits stay so in DDR, in every kind of program, and give the right answers."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import npu
from npu.compiler.ir.builder import Builder
from npu.compiler.ir.constants import narrow
from npu.compiler.ir.constants.lazy import Lazy, whole
from npu.compiler.ir.folding import literal
from npu.compiler.ir.primitives import Contract
from npu.emulator.jit.kernels.blocking import SLICE_WORDS
from npu.hardware.spec import STCP920
from npu.isa.dtypes import DType
from npu.isa.looped.unrolling import unrolled
from npu.runtime.programs.looped import LoopedExecutable
from tests.support.guarded_launches import GuardedProgram
from tests.support.narrow_models import (
    PRODUCTS,
    assert_near,
    built,
    dequantised,
    n_bits,
    narrow_tower,
    product_model,
    random_codes,
)
from tests.support.onnx_models import ModelBuilder, normal, oracle
from tests.support.operator_checks import Choices
from tests.support.programs import interpreted

# For each weight, with its share of the scales and zero points.
BITS = [2.5, 5, 6.5, 4.5, 4.5, 5, 8.25, 8.625, 8.25, 8.25, 16]


def encodings_in(compiled):
    return [node.op.encoding for node in compiled.graph.nodes if isinstance(node.op, Contract)]


@pytest.mark.parametrize(("name", "bits"), list(zip(PRODUCTS, BITS, strict=True)))
def test_each_format_keeps_its_size_and_its_values(name, bits):
    model, feeds = product_model(PRODUCTS[name], 256, 96), {"x": normal(3, 256)}
    compiled = npu.compile(model)
    assert compiled.weights.nbytes * 8 == bits * 256 * 96
    assert npu.compile(model, "fp16").weights.nbytes == compiled.weights.nbytes
    program = compiled.lower({"rows": 3}, STCP920)
    assert_near(*interpreted(program, compiled.weights, [feeds["x"]]), *oracle(model, feeds))


@pytest.mark.parametrize("level", [0, 4])
def test_a_long_depth_gives_one_answer_in_every_kind_of_program(level):
    """It is cut into slices on the host, and into trips or iterations on the card."""
    depth, write = 5 * SLICE_WORDS + 41, partial(n_bits, zeros="packed", accuracy_level=level)
    model = product_model(write, depth, 70)
    compiled, spec = npu.compile(model), replace(STCP920, l1_weight_bytes=1 << 16)
    looped = compiled.lower_looped(None, spec)
    guarded = GuardedProgram(looped, compiled.weights)
    for rows in (1, 30):
        x, sizes = normal(rows, depth), {"rows": rows}
        (actual,) = guarded.run(sizes, [x])
        assert_near(actual, *oracle(model, {"x": x}), 1e-3 if level else 1e-5)
        assert_near(actual, *interpreted(unrolled(looped, sizes), compiled.weights, [x]))
        assert_near(actual, *interpreted(compiled.lower(sizes, spec), compiled.weights, [x]))
        scheduled = npu.InferenceSession(npu.compile(model, shapes={"x": x.shape}))
        assert_near(actual, *scheduled.run(None, {"x": x}))


@pytest.mark.parametrize("rows", [2, 300])
def test_any_number_of_threads_give_the_same_bits(rows):
    compiled, feeds = npu.compile(product_model(n_bits, 512, 2000)), {"x": normal(rows, 512)}
    one, two = (npu.InferenceSession(compiled, threads=n).run(None, feeds) for n in (1, 2))
    np.testing.assert_array_equal(one, two)


@pytest.mark.parametrize(("level", "quantises"), [(0, False), (1, False), (3, False), (4, True)])
def test_activations_are_quantised_only_if_the_model_asks(level, quantises):
    (encoding,) = encodings_in(
        npu.compile(product_model(partial(n_bits, accuracy_level=level), 96, 70))
    )
    assert encoding.quantises_rows is quantises


@pytest.mark.parametrize("batch", ["n", 1])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_convolution_keeps_its_8_bits_through_a_batch_norm(batch, precision):
    m = ModelBuilder(21)
    x = m.Relu(m.input("x", [batch, 20, 5, 4]))
    y = m.Conv(x, dequantised(m, (40, 20, 3, 3), np.int8, 0), pads=[1] * 4)
    model = built(m, m.BatchNormalization(y, *normal(3, 40), 1 + normal(40) ** 2))
    compiled, feeds = npu.compile(model, precision), {"x": normal(1, 20, 5, 4)}
    assert [each.codes for each in encodings_in(compiled)] == ["int8"]
    actual = npu.InferenceSession(compiled).run(None, feeds)
    assert_near(*actual, *oracle(model, feeds), 1e-5 if precision == "fp32" else 2e-3)


def test_multiply_adds_are_counted_in_the_precision_of_the_activations():
    compiled, sizes, layer = npu.compile(narrow_tower(), "fp16"), {"rows": 3}, 3 * 128 * 128
    looped = LoopedExecutable(compiled.lower_looped(None, STCP920), "jit", in_fp32=False).at(sizes)
    for totals in (looped.totals, compiled.lower(sizes, STCP920).totals):
        assert (totals.macs, totals.fp16_macs, totals.int8_macs) == (4 * layer, 2 * layer, layer)


def test_a_profile_names_the_codes(tmp_path):
    npu.profile(narrow_tower(), {"x": normal(2, 128)}, runs=1).dump(tmp_path / "trace.json")
    assert "FP16 by NF4" in (tmp_path / "trace.json").read_text()


def test_weights_that_a_branch_or_a_loop_captures_are_stored_once():
    m = ModelBuilder(21)
    x, weights = m.input("x", ["t", 2, 64]), dequantised(m, (1, 256, 64), np.int8, 1)
    matrix = dequantised(m, (64, 256), np.int8, 1)
    arms = m.subgraph(lambda a: [a.MatMul(x, matrix)]), m.subgraph(lambda a: [a.Neg(x)])
    chosen = m.If(m.input("c", [], np.bool_), then_branch=arms[0], else_branch=arms[1])
    model = built(m, chosen, m.LSTM(x, weights, weights, hidden_size=64))
    compiled, feeds = npu.compile(model), {"x": normal(3, 2, 64), "c": np.array(True)}
    assert compiled.weights.nbytes < 4 * 256 * 64  # One matrix of floats.
    for pair in zip(
        npu.InferenceSession(compiled).run(None, feeds), oracle(model, feeds), strict=True
    ):
        assert_near(*pair)


def test_a_shallow_matrix_is_no_larger_than_its_floats():
    assert npu.compile(product_model(PRODUCTS["INT8"], 3, 3200)).weights.nbytes <= 4 * 3 * 3200


def test_a_block_of_zero_weights_gives_exactly_zero():
    m, codes = ModelBuilder(21), random_codes((128, 64), ml_dtypes.int4)
    codes[:, 5] = 0
    model = built(m, m.MatMul(m.input("x", ["n", 128]), m.DequantizeLinear(codes, 1.0)))
    (y,) = npu.InferenceSession(model).run(None, {"x": normal(2, 128)})
    assert y[:, 4].all()
    assert not y[:, 5].any()


@pytest.mark.parametrize(("axis", "block"), [(0, 10), (1, 16)])
def test_blocks_that_the_mme_cannot_take_become_floats(axis, block):
    def write(m, x, *shape):
        return m.MatMul(x, dequantised(m, shape, np.int8, axis, block))

    model, feeds = product_model(write, 100, 64), {"x": normal(2, 100)}
    compiled = npu.compile(model)
    assert encodings_in(compiled) == [None]
    assert_near(*npu.InferenceSession(compiled).run(None, feeds), *oracle(model, feeds))


@pytest.mark.parametrize(
    ("dtype", "form", "bits"),
    [
        (ml_dtypes.int4, (1, 32, True), 5.25),
        (np.uint8, (0, 0, True), 8.35),
        (ml_dtypes.float8_e4m3fnuz, (), 8.2),
        (ml_dtypes.bfloat16, None, 16),
    ],
)
def test_an_embedding_table_stays_narrow(dtype, form, bits):
    m, shape = ModelBuilder(21), (400, 128)
    table = m.Cast(normal(*shape).astype(dtype), to=1) if form is None else None
    table = table or dequantised(m, shape, dtype, *form)
    model = built(m, m.Gather(table, m.input("ids", ["n"], np.int64)))
    compiled, feeds = npu.compile(model), {"ids": np.array([3, -1, 0, 3])}
    assert compiled.weights.nbytes * 8 <= 1.01 * bits * 400 * 128
    assert_near(*npu.InferenceSession(compiled).run(None, feeds), *oracle(model, feeds), 0)


def random_view(pick, b, x, values):
    """The same view of a node and of an array."""
    kind, axis = pick.one_of("transpose", "slice", "reshape"), pick.integers(0, x.rank - 1)
    if kind == "transpose":
        order = [each % x.rank for each in pick.axes(x.rank, x.rank)]
        return b.transpose(x, order), values.transpose(order)
    if kind == "slice":
        start, step = pick.one_of(0, 0, 1, 4) % x.shape[axis], pick.one_of(1, 1, 2, -1)
        positions = range(x.shape[axis])[start :: abs(step)][:: np.sign(step)]
        return b.slice(x, axis, positions[0], len(positions), step), values.take(positions, axis)
    lengths = [1]
    while (left := values.size // np.prod(lengths)) > 1 and len(lengths) < 3:
        lengths.append(pick.one_of(*(n for n in range(1, 49) if left % n == 0)))
    values = values.reshape(-1, *lengths[pick.integers(0, 1) :])
    return b.reshape(x, values.shape), values


def test_random_views_of_a_narrow_constant_have_its_elements():
    kept = 0
    for seed in range(150):
        pick, b, shape = Choices(seed), Builder(""), (24, 32, 36)
        blocks = tuple(pick.one_of(1, 4, 5, size, size) for size in shape)
        coded = narrow.coded_values(Lazy.of(codes := random_codes(shape, np.int8, seed)))
        steps = normal(*coded._replace(blocks=blocks).grid)
        x = literal(narrow.scaled(coded, blocks, steps), DType.FP32, "")
        values = codes * np.kron(steps, np.ones(blocks, np.float32))[:24, :32, :36]
        for _ in range(3):
            x, values = random_view(pick, b, x, values)
        np.testing.assert_array_equal(whole(x.value), values)
        kept += isinstance(x.value, narrow.Narrow)
    assert 30 < kept < 120  # Both outcomes are common.
