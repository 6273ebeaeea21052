import asyncio
import os
import signal
import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import CollectorRegistry

from npu.errors import HostMemoryError, InputError, WorkerError
from npu.hardware.spec import MIB
from npu.memory_budget import MemoryBudget
from npu.runtime.programs.executables import gc_paused
from npu.tasks.audio.clips import decode_clip
from serving.errors import QueueFullError, QueueTimeoutError
from serving.system.processes import process_status
from serving.telemetry.decoding import DecodingMetrics
from serving.workers.decoders import Decoders
from tests.support.audio import decoded, encoded, noise
from tests.support.daemons import wait_until
from tests.support.decoders import process_id, repeat, signal_itself, spin, wait_for_writer

pytestmark = pytest.mark.anyio


class Pool:
    def __init__(self, timeout_s=None):
        self.memory, self.registry = MemoryBudget(600 * MIB, "get more"), CollectorRegistry()
        self.for_workers = MemoryBudget(parent=self.memory)
        metrics = DecodingMetrics(self.registry)
        self.decoders = Decoders(self.memory, self.for_workers, metrics, 1, timeout_s)
        self.close = self.decoders.close

    async def decode(self, decoder, data=b"ab", *arguments, **limits):
        async with self.decoders.decoded("image", decoder, data, *arguments, **limits) as result:
            return result

    def metric(self, name, **labels):
        return self.registry.get_sample_value(f"stc_serving_{name}", {"kind": "image", **labels})

    async def spinning(self, path, count):
        """Tasks that each hold a process, and the ids of those."""
        tasks = [asyncio.create_task(self.decode(spin, bytes(path))) for _ in range(count)]
        path.touch()
        await asyncio.to_thread(wait_until, lambda: path.read_text().count("\n") == count)
        return tasks, list(map(int, path.read_text().split()))


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    monkeypatch.setattr("serving.workers.decoders.usable_cores", lambda: 2)


@pytest.fixture
def pool():
    with closing(Pool()) as pool:
        yield pool


async def test_a_result_is_reserved_while_it_is_used(pool):
    data = os.urandom(2 * MIB)
    async with pool.decoders.decoded("image", repeat, data, 3) as result:
        assert result.tobytes() == data * 3
        assert pool.memory.used_bytes - pool.for_workers.used_bytes == 6 * MIB
    pool.close()
    assert pool.memory.used_bytes == 0
    assert pool.metric("decoded_files_total", outcome="ok") == 1
    assert pool.metric("decoding_host_seconds_count") == 1


async def test_a_decoder_gets_no_more_memory_than_the_budget_has_or_than_it_reserved(pool):
    first = await pool.decode(process_id)
    with pytest.raises(HostMemoryError, match="decoding the image needs"):
        await pool.decode(repeat, b"a", 700 * MIB)
    with pytest.raises(InputError, match="more memory to decode than its header implies"):
        await pool.decode(repeat, b"a", 200 * MIB, MIB)
    assert (await pool.decode(repeat, b"a", 64 * MIB)).size == 64 * MIB
    assert await pool.decode(process_id) == first


async def test_a_file_that_takes_too_long_is_bad_input(pool, tmp_path):
    with pytest.raises(InputError, match=r"takes more than 0\.05 s to decode"):
        await pool.decode(spin, bytes(tmp_path / "ids"), max_cpu_s=0.05)
    assert pool.metric("decoded_files_total", outcome="invalid_input") == 1


@pytest.mark.parametrize("name", ["SIGSEGV", "SIGSTOP"])
async def test_a_process_that_dies_or_stops_fails_only_its_own_file(pool, name):
    bad, good = pool.decode(signal_itself, b"", name), pool.decode(repeat, b"ab", 2)
    bad, good = await asyncio.gather(bad, good, return_exceptions=True)
    assert isinstance(bad, WorkerError)
    assert good.tobytes() == b"abab"
    os.kill(await pool.decode(process_id), getattr(signal, name))
    assert (await pool.decode(repeat, b"ab", 1)).tobytes() == b"ab"


async def test_the_queue_is_bounded_and_cancelling_ends_a_process(pool, tmp_path):
    tasks, ids = await pool.spinning(tmp_path / "ids", 2)
    waiting = asyncio.create_task(pool.decode(repeat, b"ab", 1))
    await asyncio.sleep(0)
    assert pool.metric("decoding_queued_files") == 1
    with pytest.raises(QueueFullError):
        await pool.decode(process_id)
    for task in tasks:
        task.cancel()
    assert (await waiting).tobytes() == b"ab"
    await asyncio.to_thread(wait_until, lambda: all(process_status(x).has_ended for x in ids))


async def test_a_file_waits_no_longer_than_the_timeout(tmp_path):
    with closing(Pool(timeout_s=0.01)) as pool:
        tasks, _ = await pool.spinning(tmp_path / "ids", 2)
        with pytest.raises(QueueTimeoutError):
            await pool.decode(process_id)
        for task in tasks:
            task.cancel()


async def test_a_refused_file_is_freed_at_once_and_no_collection_meets_its_buffer():
    async def is_refused(view):
        try:
            await pool.decode(decode_clip, view)
        except InputError:
            return True

    body = np.ones(1000, np.uint8)
    kept = weakref.ref(body)
    with closing(Pool()) as pool, gc_paused():
        async with pool.decoders.decoded("image", process_id, view := memoryview(b"ab")):
            view.release()  # This fails if a PickleBuffer has it.
        assert await is_refused(memoryview(body))
        del body
        await asyncio.to_thread(wait_until, lambda: kept() is None)


async def test_a_cancelled_file_that_ends_by_itself_costs_no_process(pool, tmp_path, monkeypatch):
    monkeypatch.setattr("serving.workers.decoders._GRACE_S", 600)
    first = await pool.decode(process_id)
    os.mkfifo(pipe := tmp_path / "pipe")
    task = asyncio.create_task(pool.decode(wait_for_writer, bytes(pipe)))
    with await asyncio.to_thread(pipe.open, "wb"):
        task.cancel()
        await asyncio.wait([task])
    await asyncio.to_thread(wait_until, lambda: pool.metric("decoding_host_seconds_count") == 2)
    assert await pool.decode(process_id) == first


async def test_what_a_library_says_of_a_file_stays_out_of_the_log(pool, capfd):
    joined = 2 * encoded(noise(1), kind="MP3")
    decoded(joined)
    assert capfd.readouterr().err
    await pool.decode(decode_clip, joined)
    assert not capfd.readouterr().err
