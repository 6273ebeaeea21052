"""The daemon counts the programs that it compiles, and the time that requests wait for them."""

import asyncio
import threading
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

from serving.errors import QueueTimeoutError
from serving.telemetry.compilations import Compilations
from tests.support.onnx_models import ModelBuilder, normal, small_classifier
from tests.support.serving.rig import put_model, running_server

pytestmark = pytest.mark.anyio

HOUR_S = 3600


class Counts(NamedTuple):
    programs: float
    compile_s: float
    waited_s: float


def counts(rig):
    names = "compilations", "compile_host_seconds", "compile_wait_host_seconds"
    return Counts(*(rig.metric(f"stc_serving_{name}_total", "m") for name in names))


def spectrum(length_is_an_input=False):
    """A transform needs a program for each length, and one from data is known only in the run."""
    m = ModelBuilder()
    x = m.Unsqueeze(m.input("x", ["n"]), [0, 2])
    return m.build(
        m.DFT(x, m.Squeeze(m.input("k", [1], np.int64))) if length_is_an_input else m.DFT(x)
    )


@pytest.fixture
async def slow_rig(tmp_path, monkeypatch):
    """Each wait for a program counts an hour more than it took. Compiling needs `may_compile`."""
    clock = SimpleNamespace(
        monotonic=time.monotonic, monotonic_ns=lambda: time.monotonic_ns() + HOUR_S * 10**9
    )
    monkeypatch.setattr("serving.engines.batching.compiling.time", clock)
    put_model(tmp_path, "m", spectrum())
    async with running_server(tmp_path) as rig:
        rig.may_compile = threading.Event()
        rig.workers.before_call = rig.may_compile.wait
        yield rig
        rig.may_compile.set()


async def test_a_program_made_at_load_is_counted_and_no_request_waits_for_it(tmp_path):
    put_model(tmp_path, "m", small_classifier(batch=2))
    async with running_server(tmp_path) as rig:
        loaded = counts(rig)
        await rig.infer("m", {"x": normal(2, 3, 8, 8)})
        assert counts(rig) == loaded
    assert (loaded.programs, loaded.waited_s) == (1, 0)
    assert loaded.compile_s > 0


async def test_only_the_first_request_of_a_length_waits_for_a_program(tmp_path):
    put_model(tmp_path, "m", spectrum())
    async with running_server(tmp_path) as rig:
        for length in (5, 9):
            before, started = counts(rig), time.monotonic()
            await rig.infer("m", {"x": normal(length)})
            after, elapsed_s = counts(rig), time.monotonic() - started
            added = Counts(*np.subtract(after, before))
            assert added.programs == 1
            assert 0 < added.compile_s <= added.waited_s + 1e-9 <= elapsed_s
            await rig.infer("m", {"x": normal(length)})
            assert counts(rig) == after


async def test_a_program_that_is_compiled_during_the_run_is_waited_for_too(tmp_path):
    put_model(tmp_path, "m", spectrum(length_is_an_input=True))
    async with running_server(tmp_path) as rig:
        before = counts(rig)
        await rig.infer("m", {"x": normal(7), "k": np.array([3])})
        added = Counts(*np.subtract(counts(rig), before))
    assert added.programs > 0
    assert added.waited_s == pytest.approx(added.compile_s)


async def test_each_request_that_waits_for_one_program_adds_its_own_time(slow_rig):
    before = counts(slow_rig)
    waiting = await slow_rig.start(*(slow_rig.infer("m", {"x": normal(5)}) for _ in range(3)))
    slow_rig.may_compile.set()
    await asyncio.gather(*waiting)
    added = Counts(*np.subtract(counts(slow_rig), before))
    assert added.programs == 1
    assert added.waited_s // HOUR_S == 3


async def test_a_request_that_times_out_before_its_program_is_ready_has_waited(slow_rig):
    with pytest.raises(QueueTimeoutError):
        await slow_rig.infer("m", {"x": normal(5)}, timeout_s=0.01)
    assert counts(slow_rig).waited_s // HOUR_S == 1


def test_a_compilation_that_fails_adds_time_but_no_program():
    compilations = Compilations()
    with pytest.raises(ZeroDivisionError):
        compilations.counting(lambda: 1 / 0)()
    assert (compilations.programs, compilations.waited_ns) == (0, 0)
    assert compilations.host_ns > 0
