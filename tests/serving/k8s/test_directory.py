"""How often a daemon asks the API server for peers. The clock and the server are stand-ins."""

import asyncio
from collections import Counter

import pytest

from npu.sources.policy import SourcePolicy
from serving.k8s.agent.directory import ReportDirectory
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.report import Report

pytestmark = pytest.mark.anyio

PEERS = [
    Report("uid", "node", f"10.0.0.{number}", 1, 2, True, True, {}).manifest("pod")
    for number in range(4)
]


class World:
    def __init__(self, peers):
        self.peers, self.now_s, self.lists = peers, 0, Counter()
        me = AgentSettings("npu", "me", "uid", "10.0.0.9", "node", SourcePolicy())
        self.directory = ReportDirectory(self, me, lambda _: True, lambda: self.now_s)

    async def pages(self, path, query):
        if "shard" in (selector := query["labelSelector"]):
            self.lists[selector.partition(",")[0]] += 1
        yield [], "1"  # A selector may leave nothing of a page that is not the last.
        yield self.peers, "1"
        assert not self.peers, "these were enough"

    async def request_every_second(self, models, seconds):
        for _ in range(seconds):
            self.now_s += 1
            for model in models:
                await self.directory.find(model)
                await asyncio.sleep(0)


@pytest.mark.parametrize("count", [1, 10])
async def test_the_rate_of_lookups_does_not_grow_with_the_models(count):
    world = World(PEERS)
    await world.request_every_second([f"model-{number}" for number in range(count)], 620)
    assert world.lists.total() == count + 20
    assert set(world.lists.values()) == {1 + 20 // count}


async def test_a_model_with_no_peer_is_looked_for_ever_less_until_something_is_edited():
    world = World([])
    await world.request_every_second(["broken"], 600)
    world.lists.clear()
    await world.request_every_second(["broken"], 310)
    assert world.lists.total() == 10

    world.peers = PEERS
    world.directory.note_change()
    world.now_s += 2
    assert len(await world.directory.find("broken")) == 4
