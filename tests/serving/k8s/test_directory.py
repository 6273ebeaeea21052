"""How often a daemon asks the API server for peers. The clock and the server are stand-ins."""

import asyncio
from collections import Counter

import pytest

from daemonkit.k8s import ApiError
from npu.sources.policy import SourcePolicy
from serving.k8s.agent.directory import ReportDirectory
from serving.k8s.agent.settings import AgentSettings
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import Report

pytestmark = pytest.mark.anyio

PEERS = [
    Report("uid", "node", f"10.0.0.{number}", 1, 2, True, True, {}).manifest("pod")
    for number in range(4)
]


class World:
    def __init__(self, peers):
        self.peers, self.now_s, self.lists = peers, 0, Counter()
        self.model = NpuModel("m", "uid", 1, {}, {}, unplaced=False)
        me = AgentSettings("npu", "me", "uid", "10.0.0.9", "node", SourcePolicy())
        self.directory = ReportDirectory(
            self, me, lambda _: self.model, ["own"], lambda: self.now_s, lambda: [self.model]
        )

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


@pytest.mark.parametrize(
    ("answer", "is_gone"),
    [(PEERS[:1], False), (PEERS[1:2], True), ([], True), (ApiError("refused"), False)],
)
async def test_a_peer_is_gone_only_if_its_report_is_or_has_another_address(answer, is_gone):
    world, queries = World(PEERS), []
    peer, *_ = await world.directory.find("m")

    async def pages(_, query):
        queries.append(query)
        if isinstance(answer, ApiError):
            raise answer
        yield answer, "1"

    world.pages = pages
    assert await asyncio.gather(*map(world.directory.is_gone, [peer] * 2)) == [is_gone] * 2
    assert queries == [{"fieldSelector": "metadata.name=pod"}]


def failures(*reasons):
    return [{"reason": each} for each in reasons]


SERVED = {"firstServedTime": "2030-01-01T00:00:00Z", "observedGeneration": 2, "desiredNodes": 2}


@pytest.mark.parametrize(
    ("status", "is_expected"),
    [
        ({}, False),
        ({"readyNodes": 1}, True),
        (SERVED, True),
        (SERVED | {"desiredNodes": 0}, False),
        (SERVED | {"failures": failures("LoadFailed", "NoDaemon")}, True),
        (SERVED | {"failures": failures("LoadFailed", "LoadFailed")}, False),
        (SERVED | {"failures": failures(*["LoadFailed"] * 3), "desiredNodes": 9}, False),
        (SERVED | {"failures": failures(*["LoadFailed"] * 2), "observedGeneration": 1}, True),
    ],
)
def test_a_model_is_expected_back_if_it_was_served_and_can_be_again(status, is_expected):
    world, metadata = World([]), {"name": "m", "uid": "uid", "generation": 2}
    world.model = NpuModel.read({"metadata": metadata, "spec": {"source": "s"}, "status": status})
    assert world.directory.expects("m") == is_expected
    assert world.directory.sources() == ({"m": "s"} if is_expected else {})
    assert not world.directory.expects("own")


async def test_a_model_that_a_peer_had_is_expected_back_without_any_status():
    world = World(PEERS)
    await world.directory.find("m")
    world.peers, world.now_s = [], 2
    assert (await world.directory.find("m", refresh=True), world.directory.expects("m")) == (
        (),
        True,
    )
