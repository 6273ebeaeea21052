"""When a model gets a program, and when it makes do with the one that it has."""

import gc
import pickle
import tracemalloc

import numpy as np
import pytest

import npu
from npu.errors import DeviceMemoryError, InputError
from npu.hardware.spec import MIB, STCP920, CardSpec
from npu.runtime import load
from npu.runtime.execution import model as runtime
from npu.runtime.programs import cache as programs
from npu.runtime.programs.executables import Variant
from npu.runtime.programs.looped import LoopedExecutable
from tests.support.onnx_models import ModelBuilder, assert_close, embedding, normal, oracle


@pytest.fixture
def made(monkeypatch):
    """What is made for sessions, in order."""
    found = []

    def make_program(*arguments):
        found.append(programs.make_program(*arguments))
        return found[-1]

    monkeypatch.setattr(load, "make_program", make_program)
    return found


@pytest.fixture
def launches(monkeypatch):
    found, execute = [], runtime.execute

    def noting(executable, memory, bound, *others):
        found.append(bound)
        return execute(executable, memory, bound, *others)

    monkeypatch.setattr(runtime, "execute", noting)
    return found


def attention_with_a_cache(width=16, stores_scores=False):
    m = ModelBuilder()
    x, past = (m.input(name, ["batch", name + "_length", width]) for name in ("x", "past"))
    keys = m.Concat(past, m.MatMul(x, normal(width, width, scale=0.2)), axis=1)
    scores = m.Softmax(m.MatMul(x, m.Transpose(keys, perm=[0, 2, 1])))
    second_reader = [m.ReduceMax(scores, axes=[1])] if stores_scores else []
    return m.build(m.MatMul(scores, keys), keys, *second_reader)


def tokens(batch, length, past, width=16):
    return {"x": normal(batch, length, width), "past": normal(batch, past, width, seed=1)}


def check(session, model, feeds):
    assert_close(session.run(None, feeds), oracle(model, feeds))


def test_the_program_made_at_load_takes_a_prompt_and_a_growing_cache(made):
    session = npu.InferenceSession(model := attention_with_a_cache())
    assert [type(each) for each in made] == [LoopedExecutable]
    for shape in [(1, 9, 0), (1, 1, 9), (1, 1, 10), (3, 70, 200), (1, 1, 0), (2, 1, 3000)]:
        check(session, model, tokens(*shape))
    assert len(made) == 1


@pytest.mark.slow
def test_after_2000_shapes_memory_is_flat_and_nothing_has_been_compiled(made):
    session = npu.InferenceSession(attention_with_a_cache())

    def bytes_after(pasts):
        for past in pasts:
            for length in range(1, 21):
                session.run(None, tokens(1, length, past))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = bytes_after(range(50)), bytes_after(range(50, 100))
    finally:
        tracemalloc.stop()
    assert late - early < 32_000
    assert len(made) == 1


def test_the_program_made_at_load_pools_an_image_of_any_usual_size(made):
    m = ModelBuilder()
    x = m.input("x", ["batch", 2, "height", "width"])
    session = npu.InferenceSession(model := m.build(m.GlobalAveragePool(x), m.GlobalMaxPool(x)))
    for shape in [(2, 2, 1, 1), (1, 2, 7, 5), (1, 2, 480, 640)]:
        check(session, model, {"x": normal(*shape) + 1})
    assert len(made) == 1


def test_an_axis_of_one_that_must_broadcast_gets_one_more_program(made):
    m = ModelBuilder()
    model = m.build(m.Add(m.input("x", ["n", 8]), m.input("y", ["m", 8])))
    session = npu.InferenceSession(model)
    for n, other in [(3, 3), (1, 1), (4, 1), (9, 1), (5, 5)]:
        check(session, model, {"x": normal(n, 8), "y": normal(other, 8, seed=1)})
    assert len(made) == 2
    with pytest.raises(InputError, match="cannot take n=2, m=3"):
        session.run(None, {"x": normal(2, 8), "y": normal(3, 8)})


def test_rows_too_long_for_l1_share_one_more_program(made):
    m = ModelBuilder()
    model = m.build(m.Softmax(m.input("x", [2, "n"])))
    session = npu.InferenceSession(model)
    for length in (10, 70_000, 32_640, 200_001, 65_280):
        check(session, model, {"x": normal(2, length)})
    assert len(made) == 2


def test_a_cumulative_sum_past_its_bound_gets_a_larger_one(made):
    m = ModelBuilder()
    model = m.build(m.CumSum(m.input("x", ["n"], np.int64), 0))
    session = npu.InferenceSession(model)
    for length, count in [(4096, 1), (4097, 2), (65_536, 2), (3, 2)]:
        check(session, model, {"x": np.arange(length)})
        assert len(made) == count


def test_a_sort_needs_a_program_only_as_its_length_doubles(made):
    m = ModelBuilder()
    model = m.build(*m.TopK(m.input("x", ["rows", "n"]), [3], outputs=2))
    session = npu.InferenceSession(model)
    for rows, n, count in [
        (1, 3, 1),
        (7, 128, 1),
        (2, 129, 2),
        (0, 256, 2),
        (3, 1000, 3),
        (5, 9, 3),
    ]:
        check(session, model, {"x": normal(rows, n).round(1)})
        assert len(made) == count
    with pytest.raises(InputError, match="cannot take 3 of 2"):
        session.run(None, {"x": normal(1, 2)})


@pytest.mark.parametrize("points", [20, 67, 1024])
def test_a_fourier_transform_fixes_only_its_own_length(made, points):
    m = ModelBuilder()
    session = npu.InferenceSession(m.build(m.DFT(m.input("x", ["frames", "points", 1]))))
    for frames in (3, 0, 1, 32, 70):
        x = normal(frames, points, 1)
        exact = np.fft.fft(x[..., 0].astype(np.float64))
        expected = np.stack([exact.real, exact.imag], -1)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, atol=2e-4)
    assert [type(each) for each in made if each] == [LoopedExecutable]


def test_lengths_that_come_from_data_need_no_program_of_their_own(made):
    m = ModelBuilder()
    x = m.input("x", ["n"])
    model = m.build(m.Exp(m.Compress(x, m.Greater(x, 0.0))))
    session = npu.InferenceSession(model)
    at_load = len(made)
    for length in (20, 33, 100):
        check(session, model, {"x": normal(length, seed=length)})
    assert len(made) == at_load


def test_an_empty_tensor_whose_strides_overflow_a_word_is_rejected():
    m = ModelBuilder()
    x = m.input("x", ["a", "b", "c"])
    session = npu.InferenceSession(m.build(m.Add(m.Unsqueeze(x, [2]), m.Unsqueeze(x, [3]))))
    (empty,) = session.run(None, {"x": np.zeros((0, 3, 2**25), np.float32)})
    assert empty.shape == (0, 3, 2**25, 2**25)
    with pytest.raises(InputError, match="too large"):
        session.run(None, {"x": np.zeros((0, 3, 2**40), np.float32)})


def test_a_bad_index_is_reported_against_the_table_of_that_launch():
    m = ModelBuilder()
    rows = m.Gather(m.input("table", ["n", 4]), m.input("ids", ["k"], np.int64), name="lookup")
    session = npu.InferenceSession(m.build(rows))
    with pytest.raises(InputError, match='"lookup": index 7 is out of range: expected -5 to 4'):
        session.run(None, {"table": normal(5, 4), "ids": np.array([1, 7])})


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_takes_a_launch_for_a_thousand_steps(op, gates, launches):
    m = ModelBuilder()
    weights = [normal(2, gates * 8, 8, seed=seed, scale=0.3) for seed in (1, 2)]
    x = m.input("x", ["steps", "batch", 8])
    model = m.build(*m.node(op, x, *weights, hidden_size=8, direction="bidirectional", outputs=2))
    session = npu.InferenceSession(model)
    for steps, batch in [(1, 1), (7, 3), (2500, 2)]:
        launches.clear()
        check(session, model, {"x": normal(steps, batch, 8)})
    assert len(launches) <= 2 * 3 + 2


def test_a_batch_whose_tensors_outgrow_ddr_runs_a_few_rows_at_a_time(use_card, launches):
    use_card(CardSpec(ddr_bytes=4 * MIB))
    session = npu.InferenceSession(model := attention_with_a_cache(stores_scores=True))
    check(session, model, tokens(11, 500, 0))
    assert sorted(len(bound[0]) for bound in launches) == [2, 3, 3, 3]
    for too_large in (tokens(1, 1100, 0), tokens(30_000, 1, 0)):
        with pytest.raises(DeviceMemoryError, match="too large for a cluster's 4 MiB"):
            session.run(None, too_large)


def test_the_scores_of_attention_take_no_ddr(use_card):
    use_card(CardSpec(ddr_bytes=4 * MIB))
    model = attention_with_a_cache()
    check(npu.InferenceSession(model), model, tokens(1, 3000, 0))


def test_a_large_model_with_fixed_shapes_is_not_scheduled(made, monkeypatch):
    m = ModelBuilder()
    model = m.build(m.MatMul(m.input("x", [64, 32]), normal(32, 32)))
    npu.InferenceSession(model)
    monkeypatch.setattr(programs, "_MAX_SCHEDULED_MACS", 64 * 32 * 32 - 1)
    check(npu.InferenceSession(npu.compile(model)), model, {"x": normal(64, 32)})
    assert [isinstance(each, LoopedExecutable) for each in made] == [False, True]


def test_stored_shapes_keep_their_scheduled_program_beside_the_looped_one(launches):
    compiled = npu.compile(embedding(), shapes={"ids": (3,)})
    cache = npu.InferenceSession(compiled)._model.programs
    stored, other = (cache.get(Variant((("n", n),), STCP920, True)) for n in (3, 4))
    assert stored.totals == compiled.programs[0].totals
    assert type(stored.executor) is not type(other.executor)


@pytest.mark.parametrize("shapes", [None, {"x": (2, 5, 16), "past": (2, 3, 16)}])
def test_device_tensors_are_read_and_written_where_they_are(shapes, launches):
    session = npu.InferenceSession(npu.compile(attention_with_a_cache(), shapes=shapes))
    feeds = {name: npu.host.to_device(x) for name, x in tokens(2, 5, 3).items()}
    outputs = session.run_on_device(None, feeds)
    for tensor, array in zip([*feeds.values(), *outputs], launches[-1], strict=True):
        assert tensor._stored.data is array


def test_inputs_may_be_strided_or_read_only_and_are_left_as_they_were():
    session = npu.InferenceSession(model := attention_with_a_cache())
    feeds = {"x": normal(2, 16, 10)[:, :, ::2].swapaxes(1, 2), "past": normal(2, 3, 16)}
    feeds["past"].flags.writeable = False
    check(session, model, feeds)
    np.testing.assert_array_equal(feeds["past"], normal(2, 3, 16))


def test_another_process_can_make_the_program():
    compiled = npu.compile(attention_with_a_cache())
    looped = programs.make_program(compiled, "jit", Variant((), STCP920, True))
    sizes = {"batch": 2, "x_length": 5, "past_length": 3}
    assert pickle.loads(pickle.dumps(looped)).at(sizes).work == looped.at(sizes).work
