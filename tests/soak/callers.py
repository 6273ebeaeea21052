"""Stock tritonclient in each of its ways, and callers that never retry."""

import asyncio
import math
import time
from collections import deque
from contextlib import asynccontextmanager

import tritonclient.grpc.aio as grpc
import tritonclient.http.aio as http
from grpc.aio import AioRpcError
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.soak.ledger import RefusalError
from tests.support.daemons import triton_inputs

UNANSWERED_S = 120
_MEAN_PAUSE_S = 0.15
_LARGEST_BURST = 6


class Ways:
    """Each takes a case and a deadline or None, and gives the version and outputs of each reply."""

    NAMES = ("grpc", "http_binary", "http_json", "short_stream", "long_stream")

    def __init__(self, grpc_client, http_client):
        self.control, self._http = grpc_client, http_client
        self._outbox, self._unanswered = asyncio.Queue(), deque()

    async def grpc(self, case, deadline_s):
        inputs = triton_inputs(case.feeds)
        return [_read(await self.control.infer(case.model, inputs, client_timeout=deadline_s))]

    async def http_binary(self, case, deadline_s, binary=True):
        inputs = [
            http.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(
                x, binary
            )
            for name, x in case.feeds.items()
        ]
        names = next(iter(case.expected.values()), ())
        outputs = [http.InferRequestedOutput(name, binary) for name in names]
        result = await self._http.infer(
            case.model, inputs, outputs=outputs, timeout=_microseconds(deadline_s)
        )
        reply = result.get_response()
        tensors = {each["name"]: result.as_numpy(each["name"]) for each in reply["outputs"]}
        return [(int(reply["model_version"]), tensors)]

    async def http_json(self, case, deadline_s):
        return await self.http_binary(case, deadline_s, binary=False)

    async def short_stream(self, case, deadline_s):
        """A stream of its own with the request twice, which a caller who leaves cancels."""

        async def twice():
            for _ in range(2):
                yield {"model_name": case.model, "inputs": triton_inputs(case.feeds)}

        due_s = time.monotonic() + (deadline_s or math.inf)
        stream = self.control.stream_infer(twice(), stream_timeout=deadline_s)
        try:
            replies = [each async for each in stream]
        except AioRpcError as error:
            # grpc.aio's client gives itself this status if it writes after its deadline.
            late = error.details() == "Internal error from Core" and time.monotonic() >= due_s
            status = "DEADLINE_EXCEEDED" if late else error.code().name
            raise InferenceServerException(error.details(), status) from error
        finally:
            stream.cancel()
        assert len(replies) == 2
        return [_read(*each) for each in replies]

    async def long_stream(self, case, deadline_s):
        request = {"model_name": case.model, "inputs": triton_inputs(case.feeds)}
        self._outbox.put_nowait(request | {"timeout": _microseconds(deadline_s)})
        self._unanswered.append(reply := asyncio.get_running_loop().create_future())
        return [_read(*await asyncio.shield(reply))]

    async def keep_long_stream(self):
        async def requests():
            while request := await self._outbox.get():
                yield request

        async for reply in self.control.stream_infer(requests()):
            self._unanswered.popleft().set_result(reply)
        assert not self._unanswered

    def end_long_stream(self):
        self._outbox.put_nowait(None)


@asynccontextmanager
async def connected(daemon):
    async with (
        grpc.InferenceServerClient(daemon.address) as grpc_client,
        http.InferenceServerClient(daemon.http_address, conn_timeout=None) as http_client,
        asyncio.TaskGroup() as tasks,
    ):
        ways = Ways(grpc_client, http_client)
        stream = tasks.create_task(ways.keep_long_stream())
        yield ways
        ways.end_long_stream()
        await asyncio.wait_for(stream, UNANSWERED_S)


async def call(ways, way, case, ledger, deadline_s=None, leave_after_s=None):
    sent_s = ledger.clock()
    try:
        async with asyncio.timeout(leave_after_s or UNANSWERED_S):
            replies = await getattr(ways, way)(case, deadline_s)
    except TimeoutError:
        if leave_after_s:
            ledger.endings["cancelled"] += 1
        else:
            ledger.problems.append(f"{way}: {case.model} was silent for {UNANSWERED_S} s")
    except InferenceServerException as error:
        status = error.status() and error.status().removeprefix("StatusCode.")
        ledger.refused(way, case, sent_s, RefusalError(status, error.message()), bool(deadline_s))
    else:
        for version, outputs in replies:
            ledger.answered(way, case, sent_s, version, outputs)


async def call_in_bursts(ways, way, workload, ledger, random, is_running):
    """Requests that come together can share a batch. One in five is impatient."""

    def impatience():
        kind = random.choice(["deadline_s", "leave_after_s", *[None] * 8])
        return {kind: 10 ** random.uniform(-3.5, -1.5)} if kind else {}

    while is_running():
        (model,) = random.choices(list(workload.shares), list(workload.shares.values()))
        cases = random.choices(workload.cases[model], k=random.randint(1, _LARGEST_BURST))
        await asyncio.gather(*(call(ways, way, case, ledger, **impatience()) for case in cases))
        await asyncio.sleep(random.uniform(0, 2 * _MEAN_PAUSE_S))


def _read(result, error=None):
    if error:
        raise error
    reply = result.get_response()
    tensors = {each.name: result.as_numpy(each.name) for each in reply.outputs}
    return int(reply.model_version), tensors


def _microseconds(seconds):
    return seconds and round(seconds * 1e6)
