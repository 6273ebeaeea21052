"""The choice of a peer, and what is kept for it, with links that answer as they are told."""

import asyncio
import time

import pytest
from prometheus_client import CollectorRegistry

from serving.engines.queue import QueueLimits
from serving.errors import Outcome, QueueFullError, RelayedError, ShuttingDownError
from serving.peers.forwarder import Forwarder
from serving.peers.links import Peer, PeerReply, PeerRequest, UnreachableError
from serving.security.credentials import Credentials
from serving.telemetry.metrics import Metrics
from tests.support.serving.peers import Listing

pytestmark = pytest.mark.anyio


class Rig:
    """A peer's host says how it answers: `dead`, an outcome, or anything else for well."""

    def __init__(self, folder):
        self.listing, self.registry = Listing(folder / "peers.json"), CollectorRegistry()
        metrics = Metrics(self.registry)
        self.forwarder = Forwarder(self.listing, metrics, Credentials(), QueueLimits(requests=4))
        self.asked, self.closed = asked, closed = [], []

        class Link:
            def __init__(self, peer, _):
                self.host = peer.host

            async def send(self, _):
                asked.append(self.host)
                await asyncio.sleep(3600 if self.host == "stuck" else 0)
                if self.host == "dead":
                    raise UnreachableError
                if self.host in set(Outcome):
                    raise RelayedError(Outcome(self.host), "refused")
                return PeerReply(self.host.encode())

            async def close(self):
                closed.append(self.host)

        self._link = Link

    def declare(self, *lists):
        self.listing.declare(["m"], *([Peer(x, 1, 2) for x in each.split()] for each in lists))

    def forward(self):
        request = PeerRequest("m", "/", b"", {}, is_inference=True, hold=lambda _: None)
        return self.forwarder.forward(self._link, request)


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.mark.parametrize("bad", ["dead", "model_unavailable", "shutting_down", "device_error"])
async def test_a_peer_that_failed_is_avoided_unless_there_is_no_other(rig, bad):
    rig.declare(bad, f"{bad} a")
    for _ in range(5):
        assert (await rig.forward()).body == b"a"
    assert rig.asked == [bad, *"aaaaa"]
    rig.declare(bad)
    assert await rig.forward() is None
    assert rig.asked[6:] == [bad]


async def test_a_full_queue_is_not_passed_on_to_the_next_peer(rig):
    rig.declare("queue_full", "a")
    with pytest.raises(RelayedError):
        await rig.forward()
    assert rig.asked == ["queue_full"]


async def test_requests_are_spread_evenly_and_bounded_in_number(rig):
    rig.declare("a b")
    *_, last = await asyncio.gather(*(rig.forward() for _ in range(5)), return_exceptions=True)
    assert sorted(rig.asked) == [*"aabb"]
    assert isinstance(last, QueueFullError)


async def test_nothing_is_kept_for_a_peer_or_a_model_that_has_left(rig):
    def count():
        labels = {"model": "m", "outcome": "ok"}
        return rig.registry.get_sample_value("stc_serving_forwarded_requests_total", labels)

    rig.declare("a")
    await rig.forward()
    await rig.forwarder.prune(time.monotonic())
    assert (rig.closed, count()) == ([], 1)
    rig.listing.declare([], [])
    await rig.forwarder.prune(time.monotonic() + 60)
    assert (rig.closed, count()) == (["a"], None)


async def test_a_drain_gives_up_on_a_stuck_peer_in_time_to_tell_the_caller(rig):
    rig.declare("stuck")
    forwarded = asyncio.create_task(rig.forward())
    while not rig.asked:
        await asyncio.sleep(0)
    await rig.forwarder.drain(lambda: 0)
    with pytest.raises(ShuttingDownError):
        await forwarded
