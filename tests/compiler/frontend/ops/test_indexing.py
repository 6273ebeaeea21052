"""Gathers, scatters, scans and sorts, on seeded cases whose every length is symbolic."""

import numpy as np
import pytest

import npu
from npu.errors import InputError, ModelError
from npu.isa.instructions import Scatter
from tests.support.cards import TINY_CARD
from tests.support.indexing_cases import CASES, Case, model_of
from tests.support.onnx_models import ModelBuilder, assert_close, normal, oracle


def run(write, *arrays, precision="fp32", **options):
    model, feeds = model_of(Case(write, arrays))
    return npu.InferenceSession(model, precision, **options).run(None, feeds)


def check(case, precision, executors=("jit", "reference")):
    model, feeds = model_of(case)
    compiled = npu.compile(model, precision=precision)
    expected = case.expected or oracle(model, feeds)
    for executor in executors:
        outputs = npu.InferenceSession(compiled, executor=executor, threads=1).run(None, feeds)
        assert_close(outputs, expected, precision)
    return compiled, feeds, outputs


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("make", CASES)
def test_small_and_empty_tensors(make, seed):
    rng = np.random.default_rng([seed, CASES.index(make)])
    shape = rng.integers(1, 7, rng.integers(2, 5))
    shape[-1] *= seed > 0
    check(make(rng, tuple(shape)), "fp32" if seed % 2 else "fp16")


@pytest.mark.parametrize("make", CASES)
def test_a_card_with_tiny_memories_and_any_number_of_threads(make, use_card):
    use_card(TINY_CARD)
    case = make(np.random.default_rng(CASES.index(make)), (3, 41, 67))
    compiled, feeds, outputs = check(case, "fp16", ["jit"])
    again = npu.InferenceSession(compiled, threads=2).run(None, feeds)
    assert [each.tobytes() for each in again] == [each.tobytes() for each in outputs]


def test_tensors_larger_than_llb():
    def write(m, x, indices):
        summed = m.ScatterElements(x, indices, m.CumSum(x, 1), axis=1, reduction="add")
        return m.GatherElements(summed, indices, axis=1)

    indices = np.random.default_rng(0).integers(-1013, 1013, (2111, 1013))
    check(Case(write, [normal(2111, 1013), indices]), "fp16", ["jit"])


def test_the_top_50_of_a_vocabulary():
    check(Case(lambda m, x: m.TopK(x, [50], outputs=2), [normal(2, 50_257)]), "fp16", ["jit"])


def test_the_new_primitives_and_instruction_survive_a_file(tmp_path):
    m = ModelBuilder(18)
    x = m.CumSum(m.input("x", [3, 9]), 1)
    values, places = m.TopK(x, [4], outputs=2)
    model = m.build(m.ScatterElements(x, places, values, axis=1, reduction="mul"))
    npu.compile(model).save(tmp_path / "model.stcm")
    feeds = {"x": normal(3, 9)}
    outputs = npu.InferenceSession(tmp_path / "model.stcm").run(None, feeds)
    assert_close(outputs, oracle(model, feeds))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_sort_puts_nan_above_infinity_and_takes_the_zeros_as_equal(dtype):
    x = np.array([0.0, np.nan, -np.inf, -0.0, np.inf, -np.nan, 0.0, -1], dtype)
    for largest, order in ((1, [1, 5, 4, 0, 3, 6, 7, 2]), (0, [2, 7, 0, 3, 6, 4, 1, 5])):
        values, places = run(lambda m, x, up=largest: m.TopK(x, [8], largest=up, outputs=2), x)
        assert places.tolist() == order
        np.testing.assert_array_equal(values, x[order])


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_a_sort_tells_the_extremes_of_a_type_from_its_padding(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([high, low, 1, high, low], dtype)
    for largest, order in ((1, [0, 3, 2, 1, 4]), (0, [1, 4, 2, 0, 3])):
        _, places = run(lambda m, x, up=largest: m.TopK(x, [5], largest=up, outputs=2), x)
        assert places.tolist() == order


def test_fp16_does_not_make_ties_for_a_sort():
    x = np.float32(1) + np.arange(9, dtype=np.float32) * 1e-5
    _, places = run(lambda m, x: m.TopK(m.Mul(x, x), [3], outputs=2), x, precision="fp16")
    assert places.tolist() == [8, 7, 6]


def test_fp16_does_not_round_what_accumulates():
    """In FP16, 2048 + 1 is 2048."""

    def write(m, ones, zero, indices):
        total = m.ScatterElements(zero, indices, ones, reduction="add")
        return m.CumSum(ones, 0), m.Neg(m.Concat(total, zero, axis=0))

    arrays = np.ones(3000, np.float32), np.zeros(1, np.float32), np.zeros(3000, np.int64)
    running, joined = run(write, *arrays, precision="fp16")
    assert running.tolist() == list(range(1, 3001))
    assert joined.tolist() == [-3000, 0]


def test_a_mean_does_not_overflow_and_rounds_integers_down():
    high = np.iinfo(np.int64).max
    m = ModelBuilder(29)
    x = m.input("x", [2], np.int64)
    model = m.build(m.ScatterElements(x, [0, 0, 1], [high, high - 3, -4], reduction="mean"))
    (y,) = npu.InferenceSession(model).run(None, {"x": np.array([high, 1])})
    assert y.tolist() == [high - 1, -2]


def test_unpooling_puts_maxima_back_in_an_image_of_odd_size():
    def write(m, x):
        window = {"kernel_shape": [2, 2], "strides": [2, 2]}
        return m.MaxUnpool(*m.MaxPool(x, outputs=2, **window), m.Shape(x), **window)

    check(Case(write, [normal(2, 3, 7, 9)]), "fp32")


@pytest.mark.parametrize(("reduction", "expected"), [("add", [1, 1, 1]), ("mul", [0, 0, 1])])
def test_truths_add_as_or_and_multiply_as_and(reduction, expected):
    def write(m, x):
        return m.ScatterElements(x, [0, 1, 1, 2], [True, True, False, True], reduction=reduction)

    assert run(write, np.array([False, True, True]))[0].tolist() == expected


@pytest.mark.parametrize("index", [4, -10])
def test_a_constant_index_out_of_range_is_refused_as_it_was_written(index):
    m = ModelBuilder()
    with pytest.raises(ModelError, match=f"index {index} is out of range on axis 0"):
        npu.compile(m.build(m.Gather(m.input("x", [4]), index)))


def test_an_assignment_to_a_slice_moves_whole_rows():
    places = np.stack(np.meshgrid(range(2), range(4), range(3, 5), indexing="ij"), axis=-1)
    m = ModelBuilder()
    model = m.build(m.ScatterND(m.input("x", [2, 4, 9, 64]), places, m.input("y", [2, 4, 2, 64])))
    program = npu.compile(model).lower({}, TINY_CARD)
    scatters = [each for each in program.instructions() if isinstance(each, Scatter)]
    assert {each.updates.shape[1:] for each in scatters} == {(64,)}


def test_indexing_of_shapes_and_constants_folds_away():
    m = ModelBuilder()
    x = m.input("x", ["n", 6])
    shape = m.ScatterND(
        m.Concat(m.Shape(x), [2], axis=0), [[1]], m.Slice(m.CumSum([1, 2], 0), [1], [2])
    )
    compiled = npu.compile(m.build(m.Reshape(x, shape), m.NonZero([0, 5, 0, 2])))
    assert compiled.graph.is_straight_line
    y, found = npu.InferenceSession(compiled).run(None, {"x": normal(5, 6)})
    assert (y.shape, found.tolist()) == ((5, 3, 2), [[1, 3]])


X = normal(2, 3, 4)


@pytest.mark.parametrize("executor", ["jit", "reference"])
@pytest.mark.parametrize(
    ("write", "given", "problem"),
    [
        (lambda m, x, i: m.GatherElements(x, i, axis=1), [[[3]]], "index 3 .* -3 to 2"),
        (lambda m, x, i: m.GatherElements(x, i, axis=1), [[[0] * 5]], "index 4 .* -4 to 3"),
        (lambda m, x, i: m.GatherND(x, m.Reshape(i, [1, 2])), [0, -4], "index -4 .* -3 to 2"),
        (
            lambda m, x, i: m.ScatterElements(x, i, X[:1, :1, :1], axis=2),
            [[[2**62]]],
            f"index {2**62} .* -4 to 3",
        ),
        (lambda m, x, i: m.ScatterND(x, m.Reshape(i, [1, 1]), X[:1]), [2], "index 2 .* -2 to 1"),
        (lambda m, x, i: m.TensorScatter(x, X[:, :2], i), [0, 2], "index 3 .* 0 to 2"),
        (lambda m, x, i: m.TensorScatter(x, X[:, :2], i), [-1, 0], "index -1 .* 0 to 2"),
        (lambda m, x, i: m.ReverseSequence(x, i), [1, -2, 1], "index -2 .* 0 to 2"),
        (lambda m, x, i: m.CumSum(x, i), 3, "index 3 .* -3 to 2"),
        (lambda m, x, i: m.Compress(x, i, axis=0), [False, True, True], "index 2 .* -2 to 1"),
        (lambda m, x, i: m.TopK(x, m.Reshape(i, [1]), outputs=2), 5, "cannot take 5 of 4"),
        (lambda m, x, i: m.TopK(x, m.Reshape(i, [1]), outputs=2), -1, "-1 is not a length"),
    ],
)
def test_a_bad_index_is_named_with_its_node_and_range(write, given, problem, executor):
    with pytest.raises(InputError, match=rf'node "[a-z]+\d": {problem}'):
        run(write, X, np.array(given), executor=executor)


def test_one_row_of_a_constant_is_taken_at_an_inputs_length():
    """As a decoder finds a new token's position from its past."""
    m, one = ModelBuilder(), np.array(1)
    length = m.Squeeze(m.Shape(m.input("past", ["n"])))
    model = m.build(m.Gather(normal(9, 4), m.Range(length, m.Add(length, one), one)))
    session = npu.InferenceSession(model)
    for feeds in ({"past": normal(n)} for n in (0, 3, 8)):
        assert_close(session.run(None, feeds), oracle(model, feeds))
    with pytest.raises(InputError):
        session.run(None, {"past": normal(9)})
