"""ModelStreamInfer through a real daemon, and a stream's flow against a scripted caller."""

import asyncio
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.grpc.service_pb2 import ModelInferRequest
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub

from npu.hardware.spec import STCP920
from npu.memory_budget import MemoryBudget
from serving.api.converter import Converter
from serving.api.kserve.grpc.protocol import INFER
from serving.api.kserve.grpc.stream import MAX_UNANSWERED, MAX_UNANSWERED_BYTES, answer_stream
from serving.errors import ShuttingDownError
from tests.support.daemons import serve, triton_inputs
from tests.support.serving.models import TABLE


def open_stream(client):
    """A queue that receives each result, or the error in its place."""
    answers = SimpleQueue()
    client.start_stream(lambda result, error: answers.put(error or result))
    return answers


def test_tritonclient_gets_answers_in_order_and_an_error_spoils_only_its_own(daemon):
    ids = [0, 1, 2, 3, 4, 99] * 25
    with triton.InferenceServerClient(daemon.address) as client:
        answers = open_stream(client)
        for number, index in enumerate(ids):
            inputs = triton_inputs({"ids": np.array([index])})
            client.async_stream_infer("lookup", inputs, request_id=str(number))
        for number, index in enumerate(ids):
            answer = answers.get(timeout=60)
            if index == 99:
                assert "range" in answer.message()
            else:
                assert answer.get_response().id == str(number)
                np.testing.assert_array_equal(answer.as_numpy("rows"), TABLE[[index]])


def test_an_error_in_a_stream_carries_the_id_of_its_request(daemon):
    with grpc.insecure_channel(daemon.address) as channel:
        request = ModelInferRequest(model_name="absent", id="r-7")
        (answer,) = GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
    assert answer.infer_response.id == "r-7"
    assert 'unknown model "absent"' in answer.error_message


def test_a_stream_left_open_is_told_that_the_daemon_has_stopped(use_card):
    use_card(STCP920)
    with serve("builtin://digits") as daemon:
        answers = open_stream(daemon.client)
        image = np.zeros((1, 1, 8, 8), np.float32)
        daemon.client.async_stream_infer("digits", triton_inputs({"image": image}))
        assert answers.get(timeout=60).as_numpy("logits").shape == (1, 10)
        daemon.process.terminate()
        assert "the daemon is shutting down" in answers.get(timeout=60).message()
        assert daemon.process.wait(60) == 0


class EndlessCaller:
    """Sends numbers without end, to work that waits until `finish` is set."""

    transfers, converter = MemoryBudget(), Converter("test")

    def __init__(self, padding_bytes=0):
        self.sent, self.cancelled, self.received, self.padding = 0, 0, [], b" " * padding_bytes
        self.finish, self.closing = asyncio.Event(), asyncio.Event()
        self.stream = asyncio.create_task(answer_stream(self, INFER, self.echo, self.closing))

    async def read(self, is_optional):
        self.sent += 1
        return b"%d" % self.sent + self.padding

    async def write(self, answer):
        self.received.append(int(answer))

    async def echo(self, call):
        try:
            await self.finish.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return call.body


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.mark.parametrize(
    ("padding", "ahead"), [(0, MAX_UNANSWERED), (MAX_UNANSWERED_BYTES // 4, 4)]
)
def test_a_stream_reads_only_so_far_ahead_and_answers_all_of_that_before_it_closes(padding, ahead):
    async def scenario():
        caller = EndlessCaller(padding)
        await settle()
        caller.closing.set()
        await settle()
        caller.finish.set()
        with pytest.raises(ShuttingDownError):
            await caller.stream
        assert (caller.sent, caller.received) == (ahead, list(range(1, ahead + 1)))

    asyncio.run(scenario())


def test_the_work_of_a_cancelled_stream_is_dropped():
    async def scenario():
        caller = EndlessCaller()
        await settle()
        caller.stream.cancel()
        await settle()
        assert caller.cancelled == MAX_UNANSWERED

    asyncio.run(scenario())
