"""The order of streams' work, their errors and their two clocks."""

import gc
import sys
import threading
import time
from collections import OrderedDict, UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import npu
from npu import host
from npu.errors import InputError
from npu.hardware.faults.injection import inject, reset_card
from npu.hardware.faults.records import Kind
from npu.hardware.spec import STCP920
from npu.hardware.state.node import create_cards
from npu.host import ops
from tests.host.test_tensors import usage
from tests.support.onnx_models import assert_close, normal, oracle, small_classifier

_STREAMS = st.integers(0, 3)
_STEPS = st.tuples(st.sampled_from(["work"] * 3 + ["wait"] * 3 + ["fail"]), _STREAMS, _STREAMS)


@settings(max_examples=150)
@given(st.lists(_STEPS, min_size=5, max_size=40), st.permutations(range(4)))
def test_work_follows_all_that_it_waits_for_and_fails_with_it(steps, start_order):
    """Beside a model in which each stream has a set of earlier steps, a failure and a clock."""
    streams, gates = [host.Stream() for _ in range(4)], [threading.Event() for _ in range(4)]
    before, failed, card_ms = [set() for _ in streams], [False] * 4, [0.0] * 4
    tensors = [host.zeros(25_200, "uint8", each) for each in range(4)]  # 2 microseconds to read.
    log, expected, times = [], {}, []

    def work(number, tensor, fails):
        log.append(number)
        if fails:
            raise KeyError(number)
        tensor.numpy()

    start = streams[0].record()
    for stream, gate in zip(streams, gates, strict=True):
        stream.launch(gate.wait)
    for number, (kind, own, other) in enumerate(steps):
        if kind == "wait":
            streams[own].wait(streams[other].record())
            before[own] |= before[other]
            failed[own] |= failed[other]
            card_ms[own] = max(card_ms[own], card_ms[other])
            continue
        launch = streams[own].launch(work, number, tensors[own], kind == "fail")
        if not failed[own]:
            expected[number] = set(before[own])
            before[own].add(number)
            failed[own] = kind == "fail"
            card_ms[own] += 0.002
        if not failed[own]:
            times.append((launch, card_ms[own]))
    for each in start_order:
        gates[each].set()
    for stream, has_failed in zip(streams, failed, strict=True):
        if has_failed:
            with pytest.raises(KeyError):
                stream.synchronize()
        stream.close()
    assert sorted(log) == sorted(expected)
    assert all(expected[number] <= set(log[:place]) for place, number in enumerate(log))
    for launch, ms in times:
        assert launch.modelled_card_ms_since(start) == pytest.approx(ms)


def test_work_is_queued_without_waiting_and_takes_its_arrays_as_they_were(gate):
    array, out = np.float32([1, 2]), np.zeros(2, np.float32)
    with host.Stream() as stream:
        stream.launch(gate.wait)
        tensor = host.to_device(array, stream=stream)
        total = stream.launch(ops.Add, tensor, array)
        host.copy(out, tensor, stream=stream)
        array[:] = 9
        assert not (stream.is_done())
        assert not (total.is_done())
        assert not (out.any())
        gate.set()
    assert stream.is_done()
    assert (out.tolist(), total.result().numpy().tolist()) == ([1, 2], [2, 4])


@pytest.mark.parametrize("kind", [dict, OrderedDict, UserDict, namedtuple("Feeds", "x")])
def test_an_array_in_any_kind_of_container_is_taken_as_it_was(gate, kind):
    given = kind(x=(array := np.float32([1, 2])))
    with host.Stream() as stream:
        stream.launch(gate.wait)
        launch = stream.launch(lambda feeds: feeds, given)
        array[:] = 9
        gate.set()
    key = 0 if isinstance(given, tuple) else "x"
    assert (type(launch.result()), launch.result()[key].tolist()) == (kind, [1, 2])
    assert given[key] is array


def test_launches_chain_across_streams_and_devices(gate):
    session, images = npu.InferenceSession(small_classifier()), normal(2, 3, 8, 8)
    with host.Stream() as first, host.Stream() as second:
        first.launch(gate.wait)
        outputs = first.launch(session.run_on_device, None, {"x": images})
        doubled = second.launch(ops.Mul, second.launch(host.to_device, outputs[0], 3), 2)
        gate.set()
    assert doubled.result().device.id == 3
    assert_close([doubled.result().numpy() / 2], oracle(small_classifier(), {"x": images}))


@pytest.mark.parametrize("as_launch", [False, True])
@pytest.mark.parametrize("closes", [False, True])
def test_reading_or_closing_a_tensor_waits_for_what_is_queued_with_it(gate, as_launch, closes):
    with host.Stream() as stream, ThreadPoolExecutor(1) as pool:
        made = stream.launch(host.zeros, 1, "int64")
        tensor = made.result()
        stream.launch(gate.wait)
        stream.launch(host.copy, made if as_launch else tensor, [7])
        use = pool.submit(tensor.close if closes else tensor.numpy)
        with pytest.raises(TimeoutError):
            use.result(0.01)
        gate.set()
        assert closes or use.result().tolist() == [7]


@pytest.mark.parametrize("error", [ValueError("bad"), SystemExit(1), KeyboardInterrupt()])
def test_an_error_skips_later_work_until_synchronize_has_raised_it(error):
    def fail():
        raise error

    stream, log = host.Stream(), []
    earlier = stream.launch(log.append, 1)
    stream.launch(fail)
    later = stream.launch(log.append, 2)
    for wait in (later.result, stream.record().synchronize, stream.synchronize):
        with pytest.raises(type(error)) as raised:
            wait()
        assert raised.value is error
    earlier.synchronize()
    stream.launch(log.append, 3)
    stream.close()
    assert log == [1, 3]


def test_what_a_failed_stream_was_to_write_cannot_be_read():
    stream, argument, source = host.Stream(), host.zeros(2), host.to_device([1, 2])
    stream.launch(divmod, 1, 0)
    stream.launch(host.copy, argument, normal(2))
    target = host.to_device(source, stream=stream)
    with pytest.raises(ZeroDivisionError):
        argument.numpy()
    assert source.numpy().tolist() == [1, 2]
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
    assert not argument.numpy().any()
    with pytest.raises(host.DeviceError, match=r"has no value.*by zero"):
        target + 1
    host.copy(target, source)
    assert target.numpy().tolist() == [1, 2]


@pytest.mark.parametrize("kind", [Kind.ECC_UNCORRECTABLE, Kind.HANG])
def test_a_card_fault_reaches_every_stream_that_depends_on_the_card(node, gate, kind):
    tensor, first, second = host.zeros(4), host.Stream(), host.Stream()
    first.launch(gate.wait)
    moved = host.to_device(tensor, 4, stream=first)
    second.wait(first.record())
    result = second.launch(ops.Neg, moved)
    inject(node, kind, 0, time.time_ns())
    gate.set()
    for wait in (result.result, moved.numpy, second.synchronize, first.synchronize):
        with pytest.raises(npu.CardFaultError):
            wait()
    reset_card(node, 0)
    assert first.launch(ops.Neg, tensor).result().shape == (4,)


def test_a_launched_function_cannot_wait_for_a_stream():
    stream = host.Stream()
    for wait in (stream.synchronize, stream.close, lambda: stream.record().synchronize()):
        stream.launch(wait)
        with pytest.raises(host.DeviceError, match="cannot wait for a stream"):
            stream.synchronize()


def test_a_launch_cannot_write_to_its_copy_of_an_array():
    with pytest.raises(InputError, match="read-only"), host.Stream() as stream:
        stream.launch(host.copy, normal(2), host.zeros(2))


def test_a_block_that_raises_drops_the_work_that_has_not_begun(gate):
    stream, log = host.Stream(), []
    stream.launch(gate.wait)
    dropped = stream.launch(log.append, 1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stream.__exit__, KeyError, KeyError(), None)
        with pytest.raises(host.DeviceError, match="stream is closed"):  # noqa: PT012
            while True:
                stream.record()
                time.sleep(0)  # Lets the other thread run.
        gate.set()
    with pytest.raises(host.DeviceError, match="dropped after KeyError"):
        dropped.result()
    assert not log


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda stream: stream.launch(3), "cannot launch this int"),
        (lambda stream: stream.wait(stream), "expected an event"),
        (lambda stream: stream.record().host_ms_since(0), "expected an event"),
        (lambda stream: list(stream.launch(list)), "cannot be unpacked"),
        (lambda stream: ops.Neg(stream.launch(list)), r"use its result\(\)"),
    ],
)
def test_bad_arguments_are_refused_at_once(call, message):
    with host.Stream() as stream, pytest.raises(InputError, match=message):
        call(stream)


def test_an_error_that_nobody_saw_is_logged(caplog):
    seen, unseen = host.Stream(), host.Stream()
    seen.launch(int, "seen")
    unseen.launch(int, "lost")
    with pytest.raises(ValueError, match="seen"):
        seen.close()
    for thread in threading.enumerate():
        if thread.name == "npu-stream":
            thread.join()
    del seen, unseen
    gc.collect()
    assert "never synchronized: ValueError" in caplog.text
    assert "'lost'" in caplog.text
    assert "'seen'" not in caplog.text


def test_a_stream_keeps_no_tensor_once_its_work_has_ended(node):
    stream = host.Stream()
    stream.launch(host.to_device, stream.launch(host.to_device, host.zeros(100)))
    stream.synchronize()
    assert usage(node, 0).reserved_bytes == 0


def test_threads_can_share_a_stream():
    stream, log = host.Stream(), []

    def give(thread):
        for step in range(50):
            stream.launch(log.append, (thread, step))
            if step % 7 == 0:
                stream.synchronize()
                assert (thread, step) in log

    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with stream, ThreadPoolExecutor(4) as pool:
            list(pool.map(give, range(4)))
    finally:
        sys.setswitchinterval(interval_s)
    assert sorted(log, key=lambda entry: entry[0]) == [(t, s) for t in range(4) for s in range(50)]


def test_host_time_is_the_wall_clocks():
    with host.Stream() as stream:
        before_ns = time.perf_counter_ns()
        start = stream.record()
        first, last = (stream.launch(time.perf_counter_ns) for _ in range(2))
        host_ms = last.host_ms_since(start)
        after_ns = time.perf_counter_ns()
    assert (last.result() - first.result()) / 1e6 <= host_ms <= (after_ns - before_ns) / 1e6
    assert last.modelled_card_ms_since(start) == 0


@pytest.mark.parametrize(
    ("source", "target", "setup_us", "gb_per_s"),
    [(None, 0, 1, 25.2), (0, 0, 0.067, 13.5), (0, 1, 0.134, 27), (0, 4, 2, 25.2)],
)
def test_a_copy_takes_the_card_time_that_the_manual_gives(
    use_card, source, target, setup_us, gb_per_s
):
    create_cards(use_card(STCP920), 2)
    array = np.zeros(10**6, np.uint8)
    value = array if source is None else host.to_device(array, source)
    with host.Stream() as stream:
        start = stream.record()
        host.to_device(value, target, stream=stream)
        card_us = 1000 * stream.record().modelled_card_ms_since(start)
    assert card_us == pytest.approx(setup_us + 1000 / gb_per_s, abs=0.001)


@pytest.mark.parametrize(("devices", "turns"), [((0, 1), 3), ((0, 0), 6)])
def test_programs_overlap_in_card_time_only_on_different_clusters(node, gate, devices, turns):
    streams = [host.Stream(), host.Stream()]
    tensors = [host.zeros(1000, device=each) for each in devices]
    ops.Neg(tensors[0])
    one_ms = usage(node, 0).counters.cycles / STCP920.frequency_mhz / 1000
    start = streams[0].record()
    for stream, tensor in zip(streams, tensors, strict=True):
        stream.launch(gate.wait)
        for _ in range(3):
            stream.launch(ops.Neg, tensor)
    streams[0].wait(streams[1].record())
    end = streams[0].record()
    gate.set()
    assert end.modelled_card_ms_since(start) == pytest.approx(turns * one_ms)


def test_work_that_another_thread_has_seen_end_delays_nothing(node):
    tensor = host.zeros(1000)

    def card_ms():
        with host.Stream() as stream:
            start = stream.record()
            return stream.launch(ops.Neg, tensor).modelled_card_ms_since(start)

    first_ms = card_ms()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(card_ms).result() == pytest.approx(first_ms)
