"""Callers that misbehave, and compile workers that are killed or stopped."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count, cycle

import numpy as np

from npu.hardware.spec import MIB
from serving.system.processes import process_status
from tests.soak import gauges
from tests.soak.callers import UNANSWERED_S, call
from tests.soak.events import until
from tests.soak.workload import Case
from tests.support.onnx_models import normal
from tests.support.serving import models
from tests.support.serving.misbehaving import (
    CUT,
    HTTP2_GREETING,
    Zeros,
    grpc_unread,
    grpc_unread_stream,
    grpc_upload,
    http_unread,
    http_upload,
    idle_connection,
)

_OUTER = "outer (float[n,1] a) => (float[n,n] y) { b = Transpose (a) y = Mul (a, b) }"
_SPECTRUM = "spectrum (float[1,n,1] x) => (float[1,n,2] y) { y = DFT (x) }"
_GRAPHS = models.busy(), models.wide(), models.top(), *map(models.model, (_OUTER, _SPECTRUM))
MODELS = {each.graph.name: each for each in _GRAPHS}
_MAX_REQUEST_BYTES = 8 * MIB
FLAGS = (
    "--read-timeout=3",
    "--write-timeout=3",
    # Past the 15 s for which aiohttp's client keeps a connection, or it could send as that closes.
    "--idle-timeout=20",
    f"--max-request-bytes={_MAX_REQUEST_BYTES}",
)

_ANSWER = Zeros("wide", "ids", "INT64", (3072,))  # 12 MiB, more than the kernel will buffer.
_UPLOAD = Zeros("top", "x", "FP32", (MIB,))
_OVERSIZED = Zeros("top", "x", "FP32", (_MAX_REQUEST_BYTES // 4 + 1,))
_ABANDONINGS = {
    "run past its deadline": ("grpc", "deadline_s"),
    "run cancelled": ("grpc", "leave_after_s"),
    "run's stream cancelled": ("short_stream", "leave_after_s"),
    "run's connection closed": ("http_binary", "leave_after_s"),
}
# Each with what the daemon logs when it finds the worker so.
_HARMS = {
    "worker killed": (signal.SIGKILL, "got signal 9 (Killed)"),
    "worker stopped": (signal.SIGSTOP, "was stopped"),
}


class Abuses:
    """Each public method is an endless series, as those of `Events` are."""

    NAMES = frozenset(
        {"unread answers and streams", "stalled uploads", "trickling uploads"}
        | {"idle connections", "requests that never fit", *_ABANDONINGS, *_HARMS}
    )

    def __init__(self, daemon, card, ways, ledger, random):
        self._card, self._ways, self._ledger, self._random = card, ways, ledger, random
        self._http, self._grpc, self._pid = daemon.http_address, daemon.address, daemon.process.pid
        self._lengths = cycle(range(2, 200))

    async def abandoned_runs(self):
        """If they ran on, they would hold every NPC cluster, and the short run would hang."""
        for name, (way, impatience) in cycle(_ABANDONINGS.items()):
            waits_s = [self._random.uniform(0.1, 0.5) for _ in range(self._random.randint(4, 6))]
            long = _busy(trips=100_000)
            async with self._loaded("busy"):
                await asyncio.gather(*(self._call(way, long, **{impatience: x}) for x in waits_s))
                await self._call("grpc", _busy(trips=1))
            yield name

    async def unread_answers(self):
        while True:
            # A dead card's refusal would leave nothing to be unread.
            async with self._card.fault_lock, self._loaded("wide"):
                endings = await _ended(
                    http_unread(self._http, _ANSWER),
                    grpc_unread(self._grpc, _ANSWER),
                    grpc_unread_stream(self._grpc, _ANSWER, self._random.randint(1, 4)),
                )
            assert endings == [CUT, [CUT], [CUT]], endings
            yield "unread answers and streams"

    async def stalled_uploads(self):
        while True:
            await self._upload(stall_at_bytes=self._random.randrange(MIB, 3 * MIB))
            yield "stalled uploads"

    async def trickling_uploads(self):
        while True:
            await self._upload(bytes_per_s=self._random.uniform(100, 2000))
            yield "trickling uploads"

    async def idle_connections(self):
        """The read timeout ends those that have not said all. The others leave then, at first."""
        unfinished = [(self._http, b"GET /v2 HT"), (self._grpc, b"")]
        quiet = [(self._http, b""), (self._grpc, HTTP2_GREETING)]
        for number in count():
            staying = asyncio.gather(*(idle_connection(*each) for each in quiet))
            await _ended(*(idle_connection(*x) for x in unfinished * self._random.randint(1, 20)))
            if number % 4 == 3:
                await _ended(staying)
            staying.cancel()
            await asyncio.gather(staying, return_exceptions=True)
            yield "idle connections"

    async def impossible_requests(self):
        feeds = {"a": np.ones((200_000, 1), np.float32)}
        case = Case("outer", feeds, refusal=("too large for", "RESOURCE_EXHAUSTED", "507"))
        while True:
            await self._call("grpc", case)
            await self._call("http_binary", case)
            status, (trailers,) = await _ended(
                http_upload(self._http, _OVERSIZED), grpc_upload(self._grpc, _OVERSIZED)
            )
            assert status in (413, CUT)  # One that is still sending may find it closed.
            assert "--max-request-bytes" in trailers, trailers
            yield "requests that never fit"

    async def harmed_workers(self):
        """No caller may notice: a compilation that loses its worker is repeated once."""
        for name, harm in cycle(_HARMS.items()):
            await until(partial(self._harm_workers, *harm))
            yield name

    async def _harm_workers(self, signal_number, logged):
        """Whether the daemon has replaced one. It finds an idle one so only when it needs it."""
        workers = await self._resting_workers()
        compiling = asyncio.create_task(self._compile())
        await asyncio.sleep(self._random.uniform(0, 0.02))
        for pid in workers:
            self._ledger.allowed_log[f"process {pid} has ended: a worker process {logged}"] += 1
            with suppress(ProcessLookupError):  # Its compilation has just been cancelled.
                os.kill(pid, signal_number)
        await compiling
        await self._compile()
        return not workers <= set(gauges.workers_of(self._pid))

    async def _resting_workers(self):
        """None of them is repeating a compilation, so none can be lost a second time."""

        def look():
            return {pid: process_status(pid) for pid in gauges.workers_of(self._pid)}

        async with asyncio.timeout(UNANSWERED_S):
            while True:
                before = look()
                await asyncio.sleep(0.1)
                workers = {pid for pid in before if gauges.is_asleep(pid)}
                if workers and before == look():
                    return workers
                if all(each.has_ended or each.is_stopped for each in before.values()):
                    await self._compile()

    async def _compile(self):
        """Each length of a DFT needs its own program, and a model keeps fewer than there are."""
        x = normal(1, next(self._lengths), 1)
        spectrum = np.fft.fft(x[..., 0]).astype(np.complex64)
        y = np.stack([spectrum.real, spectrum.imag], axis=-1)
        await self._call("grpc", Case("spectrum", {"x": x}, {1: {"y": y}}))

    @asynccontextmanager
    async def _loaded(self, model):
        """Its arenas are large, and would look like growth as it came to use more NPC clusters."""
        await self._ways.control.load_model(model, client_timeout=UNANSWERED_S)
        yield
        await self._ways.control.unload_model(model, client_timeout=UNANSWERED_S)

    async def _call(self, way, case, **impatience):
        await call(self._ways, way, case, self._ledger, **impatience)

    async def _upload(self, **pace):
        status, (trailers,) = await _ended(
            http_upload(self._http, _UPLOAD, **pace), grpc_upload(self._grpc, _UPLOAD, **pace)
        )
        assert status in (408, CUT)
        assert "--read-timeout" in trailers, trailers


def _busy(trips):
    x = np.ones(1, np.float32)
    return Case("busy", {"x": x, "trips": np.array([trips])}, {1: {"y": x[None]}})


async def _ended(*callers):
    """What the daemon said last to each, once it has ended them all."""
    return await asyncio.wait_for(asyncio.gather(*callers), UNANSWERED_S)
