"""The choice of a peer, and what is kept for it, with links that answer as they are told."""

import asyncio
import time
from unittest.mock import Mock

import pytest
from prometheus_client import CollectorRegistry

from serving.engines.queue import QueueLimits
from serving.errors import Outcome, QueueFullError, RelayedError, ShuttingDownError
from serving.peers.forwarder import _MAX_REFUSALS, Forwarder
from serving.peers.links import Peer, PeerReply, PeerRequest, UnreachableError
from serving.security.credentials import Credentials
from serving.telemetry.metrics import Metrics
from tests.support.serving.peers import Listing
from tests.support.serving.rig import until

pytestmark = pytest.mark.anyio


class Rig:
    """A peer's host says how it answers: `dead`, an outcome, or anything else for well."""

    def __init__(self, folder, timeout_s=0):
        self.listing, self.registry = Listing(folder / "peers.json"), CollectorRegistry()
        metrics, limits = Metrics(self.registry), QueueLimits(4, timeout_s=timeout_s)
        self.forwarder = Forwarder(self.listing, metrics, Credentials(), limits)
        self.relayed = asyncio.Queue()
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
        names = ["m", "returning"]
        self.listing.declare(names, *([Peer(x, 1, 2) for x in each.split()] for each in lists))

    def forward(self, model="m", may_wait=lambda: True):
        request = PeerRequest(
            model, "/", b"", {}, is_inference=True, hold=lambda _: None, relay=self.relayed.put
        )
        return self.forwarder.forward(self._link, request, may_wait)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr("serving.peers.forwarder._HOLD_POLL_S", 0)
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


async def test_nothing_is_sent_to_the_address_of_a_silent_peer_that_is_gone(rig):
    rig.declare("a", "b")
    await rig.forward()
    rig.listing.gone.add("a")
    await rig.forward()  # It has just answered, so the directory is not asked.
    await rig.forwarder.prune(time.monotonic() + 60)
    assert (await rig.forward()).body == b"b"
    assert rig.asked == [*"aab"]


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
    await until(lambda: rig.asked)
    await rig.forwarder.drain(lambda: 0)
    with pytest.raises(ShuttingDownError):
        await forwarded


@pytest.mark.parametrize("meanwhile", ["", "dead", "shutting_down"])
async def test_requests_are_held_until_the_peer_is_back_and_keep_no_others_out(rig, meanwhile):
    rig.declare(meanwhile)
    asks = [Mock(return_value=True) for _ in range(4)]
    held = [asyncio.create_task(rig.forward("returning", may_wait)) for may_wait in asks]
    await until(lambda: min(each.call_count for each in asks) > 2 * _MAX_REFUSALS)
    assert not any(each.done() for each in held)
    with pytest.raises(QueueFullError):
        await rig.forward("returning")
    assert await rig.forward("m") is None
    rig.declare("a")
    assert [each.body for each in await asyncio.gather(*held)] == [b"a"] * 4


async def test_a_held_request_ends_at_the_queues_timeout(tmp_path):
    (rig := Rig(tmp_path, timeout_s=0.01)).declare("")
    assert await rig.forward("returning") is None


async def test_a_request_that_a_peer_keeps_failing_is_not_held_for_ever(rig):
    rig.declare("device_error")
    assert await rig.forward("returning") is None


async def test_a_held_request_goes_back_uncounted_once_this_daemon_can_run_it(rig):
    rig.declare("")
    answers = iter([True] * 3)
    assert await rig.forward("returning", lambda: next(answers, False)) is None
    labels = {"model": "returning", "outcome": "model_unavailable"}
    assert rig.registry.get_sample_value("stc_serving_forwarded_requests_total", labels) is None
