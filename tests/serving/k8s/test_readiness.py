"""What keeps a new daemon unready. Its models' states and its peers are stand-ins."""

import asyncio
from dataclasses import replace

import pytest

from daemonkit.k8s import ApiError
from serving.k8s.agent.readiness import ReadinessGate
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import ModelState, Phase

pytestmark = pytest.mark.anyio


class World:
    """It lacks one model. `answers` are what peers say, each time that they are asked."""

    def __init__(self, phase, was_served=False, answers=()):
        self.model = NpuModel("m", "uid", 1, {}, {}, False, was_served)
        self.states, self.answers = {"m": ModelState("uid", 1, phase)}, list(answers)
        self.is_starting, self.changed = True, asyncio.Event()
        self.gate = ReadinessGate(self, lambda _: self.model, self.peer_serves, self.changed)

    def lacking(self):
        return self.states

    async def peer_serves(self, _):
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer

    async def settle(self):
        running = asyncio.create_task(self.gate.run(timeout_s=0))
        await self.gate.has_settled.wait()
        return running


@pytest.mark.parametrize("phase", [Phase.LOADING, Phase.FAILED])
@pytest.mark.parametrize(
    "evidence", [{"was_served": True}, {"answers": [True]}, {"answers": [ApiError("down"), True]}]
)
async def test_a_model_that_was_served_blocks_past_the_timeout(phase, evidence, monkeypatch):
    monkeypatch.setattr("daemonkit.backoff.Backoff.next_s", lambda _: 0)
    running = await (world := World(phase, **evidence)).settle()
    assert (world.gate.is_open, world.gate.waiting_for) == (False, ("m",))
    world.states = {}
    world.changed.set()
    await running
    assert (world.gate.is_open, world.gate.waiting_for, world.is_starting) == (True, (), False)


@pytest.mark.parametrize("phase", [Phase.LOADING, Phase.FAILED])
async def test_a_model_that_was_never_served_does_not_block(phase):
    await (world := World(phase, answers=[False])).settle()
    assert world.gate.is_open


async def test_a_new_model_does_not_inherit_the_past_of_its_name():
    running = await (world := World(Phase.FAILED, was_served=True, answers=[False])).settle()
    world.model = replace(world.model, uid="another", was_served=False)
    world.changed.set()
    await running
    assert world.gate.is_open
