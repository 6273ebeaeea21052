"""Stateful models: their controls, their state, and every way in which it can end."""

import asyncio
import json
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from npu.errors import DeviceFullError, InputError, ModelError, NpuError
from npu.hardware.faults.injection import reset_card
from serving.core.request import SequenceRequest
from serving.errors import (
    MemberError,
    QueueFullError,
    ShuttingDownError,
    UnknownSequenceError,
    UnsupportedError,
)
from serving.models.model_control import ControlMode
from serving.repository.reporting import reported_config
from tests.support.serving import models
from tests.support.serving.pipelines import (
    ROW,
    TABLE,
    affine,
    after,
    ensemble_config,
    history,
    history_config,
    put_config,
    send,
    step,
)
from tests.support.serving.rig import put_model, running_server, until
from tests.support.small_ddr import kill, reserved_bytes

pytestmark = pytest.mark.anyio

ID = "data_type: TYPE_INT64 dims: 1"


@pytest.fixture
def root(tmp_path):
    put_model(tmp_path, "history", history(), config=history_config())
    return tmp_path


@pytest.fixture
def skip_time(monkeypatch):
    """Moves the event loop's clock on, and lets its timers fire."""

    async def skip(time_s):
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + time_s)
        await asyncio.sleep(1e-9)

    return skip


def active(rig):
    return rig.metric("stc_serving_stateful_sequences", "history")


def ends(rig, reason):
    return rig.metric("stc_serving_stateful_sequence_ends_total", "history", reason=reason)


async def test_sequences_share_runs_and_keep_their_own_state_in_ddr(root, node):
    names = [1, "1", 2**64 - 1, "é"]
    async with running_server(root) as rig:
        await asyncio.gather(*(send(rig, x, 0, start=True, end=True) for x in names))
        idle = reserved_bytes(node)
        await asyncio.gather(*(send(rig, x, n, start=True) for n, x in enumerate(names)))
        assert (active(rig), rig.metric("stc_serving_sequence_state_bytes", "history")) == (4, 32)
        assert reserved_bytes(node)[0] > idle[0]
        last = await asyncio.gather(*(send(rig, x, 5, end=True) for x in names))
        assert_array_equal(last, [after([n, 5]) for n in range(4)])
        assert rig.batches("history") == {4: 3}
        assert (active(rig), ends(rig, "finished"), reserved_bytes(node)) == (0, 8, idle)
        with pytest.raises(UnknownSequenceError, match="sequence 1 is not active: it has ended"):
            await send(rig, 1, 0)


async def test_requests_of_one_sequence_run_one_by_one_in_order_of_arrival(root):
    async with running_server(root) as rig:
        answers = await asyncio.gather(*(send(rig, 7, n, start=not n) for n in range(6)))
        assert_array_equal(answers, [after(range(n + 1)) for n in range(6)])
        assert_array_equal(await send(rig, 7, 3, start=True), after([3]))
        assert (active(rig), ends(rig, "restarted")) == (1, 1)


async def test_a_failed_request_leaves_the_state_as_it_was_and_harms_no_batch_mate(root):
    async with running_server(root) as rig:
        await asyncio.gather(send(rig, 1, 1, start=True), send(rig, 2, 2, start=True))
        for flags in ({}, {"start": True}, {"end": True}):
            with pytest.raises(InputError, match="index 99"):
                await send(rig, 1, 99, **flags)
        bad, good = await asyncio.gather(send(rig, 1, 99), send(rig, 2, 3), return_exceptions=True)
        assert isinstance(bad, InputError)
        assert_array_equal([good, await send(rig, 1, 4)], [after([2, 3]), after([1, 4])])
        with pytest.raises(InputError, match="index 99"):
            await send(rig, 3, 99, start=True)
        assert active(rig) == 2


@pytest.mark.parametrize(
    ("feeds", "sequence", "message"),
    [
        ({"id": [[1]]}, None, "is stateful: expected a sequence_id"),
        ({"id": [[1]]}, SequenceRequest(0, start=True), "expected a sequence_id other than 0"),
        ({"id": [[1]]}, SequenceRequest(5), "sequence 5 is not active: it was never started"),
        ({"id": [[1], [2]]}, SequenceRequest(5, start=True), "expected a batch size of 1"),
        ({"id": [[1]], "before": [[1, 2]]}, SequenceRequest(5, True), 'unknown input "before"'),
    ],
)
async def test_a_wrong_request_is_refused(root, feeds, sequence, message):
    async with running_server(root) as rig:
        with pytest.raises(InputError, match=message):
            await rig.infer(
                "history", {k: np.int64(x) for k, x in feeds.items()}, sequence=sequence
            )


async def test_a_model_without_state_refuses_a_sequence(tmp_path):
    put_model(tmp_path, "double", affine(2))
    async with running_server(tmp_path) as rig:
        with pytest.raises(UnsupportedError, match="keeps no state"):
            await rig.infer("double", {"x": TABLE}, sequence=SequenceRequest(1, start=True))


async def test_the_limit_refuses_a_start_until_a_sequence_has_idled_out(root, skip_time):
    put_config(root, "history", history_config(600, "oldest { max_candidate_sequences: 2 }"))
    async with running_server(root) as rig:
        await asyncio.gather(send(rig, 1, 1, start=True), send(rig, 2, 2, start=True))
        with pytest.raises(QueueFullError, match="2 active sequences"):
            await send(rig, 3, 3, start=True)
        await skip_time(400)
        await send(rig, 2, 2)
        await skip_time(400)
        await send(rig, 3, 3, start=True)
        with pytest.raises(UnknownSequenceError, match="no request for 600 s"):
            await send(rig, 1, 1)
        assert_array_equal(await send(rig, 2, 2), after([2, 2, 2]))
        assert ends(rig, "idle") == 1


@pytest.mark.parametrize("is_reset", [False, True])
async def test_a_fault_loses_only_the_sequences_on_its_npc_cluster(root, node, is_reset):
    async with running_server(root, clusters=2) as rig:
        await send(rig, 1, 1, start=True)
        await send(rig, 2, 2, start=True)
        kill(node, 0)
        if is_reset:
            reset_card(node, 0)
        for _ in range(2):
            with pytest.raises(UnknownSequenceError, match="lost in a fault"):
                await send(rig, 1, 1)
        assert_array_equal(await send(rig, 2, 3), after([2, 3]))
        assert_array_equal(await send(rig, 1, 4, start=True), after([4]))
        assert ends(rig, "fault") == 1


async def test_a_reload_loses_sequences_unless_nothing_has_changed(root):
    async with running_server(root, ControlMode.EXPLICIT) as rig:
        await rig.control.load("history")
        await send(rig, 1, 1, start=True)
        report = reported_config(
            rig.local.spec("history"), rig.local.loaded("history", "").interface
        )
        assert [each["name"] for each in report["input"] + report["output"]] == ["id", "y"]
        await rig.control.load("history", json.dumps(report))
        assert_array_equal(await send(rig, 1, 2), after([1, 2]))
        put_config(root, "history", history_config(idle_s=77))
        await rig.control.load("history")
        with pytest.raises(UnknownSequenceError, match="does not outlive a reload"):
            await send(rig, 1, 3)
        assert (active(rig), ends(rig, "unloaded")) == (0, 1)


async def test_a_drain_lets_sequences_end_and_starts_none(root):
    async with running_server(root) as rig:
        await send(rig, 1, 1, start=True)
        (drain,) = await rig.start(rig.local.drain())
        await asyncio.sleep(0)
        await send(rig, 1, 2)
        with pytest.raises(ShuttingDownError):
            await send(rig, 2, 1, start=True)
        assert not drain.done()
        assert_array_equal(await send(rig, 1, 3, end=True), after([1, 2, 3]))
        await drain


async def test_control_inputs_have_the_configured_values(tmp_path):
    graph = """controls (float[n,1] x, int32[n,1] s, float[n] r, bool[n,1] e, int32[n,1] c)
        => (float[n,1] y, int32[n,1] S, float[n] R, bool[n,1] E, int32[n,1] C) {
        y = Identity (x) S = Identity (s) R = Identity (r) E = Identity (e) C = Identity (c) }"""
    config = """sequence_batching { control_input [
        { name: "s" control { kind: CONTROL_SEQUENCE_START int32_false_true: [ 5, 6 ] } },
        { name: "r" control { kind: CONTROL_SEQUENCE_READY fp32_false_true: [ 0, 0.5 ] } },
        { name: "e" control { kind: CONTROL_SEQUENCE_END bool_false_true: [ false, true ] } },
        { name: "c" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 } } ] }"""
    put_model(tmp_path, "m", models.model(graph), config=config)

    async def seen(*sequence):
        outputs = await rig.infer("m", {"x": TABLE[:1, :1]}, sequence=SequenceRequest(*sequence))
        return [outputs[name].item() for name in "SREC"]

    async with running_server(tmp_path) as rig:
        first = await asyncio.gather(seen(2**32 + 9, True), seen(3, True, True))
        assert first == [[6, 0.5, False, 9], [6, 0.5, True, 3]]
        assert rig.batches("m") == {2: 1}  # Its rows are provably independent.
        assert await seen(2**32 + 9, False, True) == [5, 0.5, True, 9]
        with pytest.raises(InputError, match="expected its id to be a number"):
            await seen("text", True)


async def test_a_state_starts_from_a_file_and_grows_until_ddr_is_full(tmp_path, node):
    graph = """grow (int32[n] x, int32[m] before) => (int32[k] after) {
        after = Concat <axis = 0> (before, x) }"""
    config = """output { name: "after" data_type: TYPE_INT32 dims: -1 }
        sequence_batching { max_sequence_idle_microseconds: 3600000000 state {
          input_name: "before" output_name: "after" data_type: TYPE_INT32 dims: -1
          initial_state { data_type: TYPE_INT32 dims: 2 data_file: "first" name: "a" } } }"""
    put_model(tmp_path, "m", models.model(graph), config=config)
    (tmp_path / "m/initial_state").mkdir()
    (tmp_path / "m/initial_state/first").write_bytes(np.int32([8, 9]).tobytes())

    async def append(values, **flags):
        sequence = SequenceRequest(1, **flags)
        return (await rig.infer("m", {"x": np.int32(values)}, sequence=sequence))["after"].tolist()

    async with running_server(tmp_path) as rig:
        assert await append([1], start=True) == [8, 9, 1]
        assert await append([2, 3]) == [8, 9, 1, 2, 3]
        await append(np.zeros(199_995))
        with pytest.raises(DeviceFullError):
            await append([4])
        assert rig.metric("stc_serving_sequence_state_bytes", "m") == 800_000
        assert await append([4], start=True) == [8, 9, 4]


STATE = f'input_name: "before" output_name: "after" {ROW}'
FLAG = "control { fp32_false_true: [ 0, 1 ] }"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"state {{ {STATE.replace('before', 'z')} }}", 'there is no input "z"'),
        (f"state {{ {STATE.replace('after', 'z')} }}", 'there is no output "z"'),
        (f"state {{ {STATE.replace('FP32', 'INT8')} }}", r"says INT8 \[1, 2\], batch axis incl"),
        (f"state {{ {STATE.replace('[ 2', '[ 2, 1')} }}", r"says FP32 \[1, 2, 1\]"),
        (f"state {{ {STATE.replace('FP32', 'STRING')} }}", "holds no strings"),
        (f"state {{ {STATE.replace('[ 2', '[ 99999999999')} }}", "at most 256 MiB of state"),
        (f"state {{ {STATE} }} state {{ {STATE} }}", '"after" is listed twice'),
        (f"state {{ {STATE} initial_state {{ {ROW} }} }}", "expected zero_data or a data_file"),
        (f"state {{ {STATE} initial_state {{ {ID} zero_data: true }} }}", r"of FP32 \[2\]"),
        (f'state {{ {STATE} initial_state {{ {ROW} data_file: "short" }} }}', "8 bytes in .*got 3"),
        (f'state {{ {STATE} initial_state {{ {ROW} data_file: "../../x" }} }}', "leads outside"),
        (f'state {{ {STATE} initial_state {{ {ROW} data_file: "link" }} }}', "may not"),
        (f'control_input {{ name: "before" {FLAG} }}', 'control "before": the model has'),
        ('control_input { name: "s" control {} }', r'pbtxt:1: control_input "s": expected two'),
        ('control_input { name: "s" }', "expected one control, got 0"),
        ("oldest { max_candidate_sequences: -1 }", "max_candidate_sequences: expected at most"),
        ("oldest { preferred_batch_size: 9 }", "expected sizes from 1 to max_batch_size"),
    ],
)
async def test_a_wrong_configuration_is_refused_with_its_fault(root, text, message):
    put_config(root, "history", f"max_batch_size: 8 sequence_batching {{ {text} }}")
    (root / "history/initial_state").mkdir()
    (root / "history/initial_state/short").write_bytes(b"abc")
    (root / "history/initial_state/link").symlink_to("../config.pbtxt")
    with pytest.raises(ModelError, match=message):
        async with running_server(root):
            pass


async def test_an_ensemble_advances_all_its_states_or_none(root):
    put_model(root, "second", history(), config=history_config())
    config = ensemble_config(
        step("history", {"id": "id"}, {"y": "y"}),
        step("second", {"id": "other"}, {"y": "z"}),
        inputs={"id": ID, "other": ID},
        outputs=("y", "z"),
    )
    put_config(root, "both", config)

    def call(first, second, outputs=(), **flags):
        feeds = {"id": np.int64([[first]]), "other": np.int64([[second]])}
        wanted = dict.fromkeys(outputs, 0)
        return rig.infer("both", feeds, outputs=wanted, sequence=SequenceRequest(1, **flags))

    async with running_server(root) as rig:
        await call(1, 2, ["y"], start=True)  # Its second step is run all the same.
        with pytest.raises(MemberError, match='step "second"'):
            await call(3, 99)
        _, last = await asyncio.gather(call(4, 5), call(6, 7, end=True))
        assert_array_equal([last["y"], last["z"]], [after([1, 4, 6]), after([2, 5, 7])])
        assert active(rig) == 0


@pytest.mark.parametrize("seed", range(6))
async def test_every_answer_follows_from_exactly_the_earlier_answered_requests(
    root, node, skip_time, seed
):
    """Amid bad inputs, cancellations, faults and timeouts. Only the last two may lose a state."""
    rng, answered, may_be_lost = random.Random(seed), {}, set()
    checked = 0

    async def attempt(name):
        nonlocal checked
        value, start, end = rng.choice([*range(10), 99]), rng.random() < 0.2, rng.random() < 0.1
        start |= name not in answered and rng.random() < 0.8
        try:
            result = await send(rig, name, value, start=start, end=end)
        except UnknownSequenceError:
            assert not start
            assert name not in answered or name in may_be_lost
            answered.pop(name, None)
            return
        except NpuError:
            assert value == 99
            return
        if start:
            answered[name] = []
        answered[name].append(value)
        assert_array_equal(result, after(answered[name]))
        checked += len(answered[name]) > 1
        if end:
            del answered[name]

    async with running_server(root, clusters=3) as rig:
        for _ in range(60):
            if (event := rng.random()) < 0.04:
                await skip_time(4000)
                assert active(rig) == 0
                answered.clear()
            tasks = [asyncio.create_task(attempt(x)) for x in rng.choices(range(1, 9), k=8)]
            for _ in range(rng.randrange(8)):
                await asyncio.sleep(0)
            rng.choice(tasks).cancel()
            if event > 0.9:
                may_be_lost.update(range(1, 9))
                kill(node, rng.randrange(3))
            for result in await asyncio.gather(*tasks, return_exceptions=True):
                assert not isinstance(result, Exception), repr(result)
            if event > 0.9:
                reset_card(node, 0)
                for name in list(answered):
                    await asyncio.gather(send(rig, name, 0, end=True), return_exceptions=True)
                answered.clear()
                may_be_lost.clear()
            assert active(rig) == len(answered)
        await skip_time(4000)
        await until(lambda: not rig.registry.has_sequences("history"))
        assert rig.metric("stc_serving_sequence_state_bytes", "history") == 0
    assert checked > 100
    assert reserved_bytes(node) == [0] * 4
