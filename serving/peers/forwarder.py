"""Load balancing and failover: the least busy peer for each request, and another if it fails."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol

from npu.errors import quoted
from serving.core.request import SequenceRequest
from serving.engines.queue import QueueLimits
from serving.errors import (
    Outcome,
    QueueFullError,
    RelayedError,
    ShuttingDownError,
    UnavailableModelError,
    UnknownSequenceError,
    outcome_of,
)
from serving.peers.links import (
    FORWARDED_HEADER,
    Link,
    Peer,
    PeerReply,
    PeerRequest,
    UnreachableError,
)
from serving.peers.sequences import SequenceRoutes
from serving.security.credentials import Credentials
from serving.security.tls import Tls
from serving.telemetry.metrics import Metrics

# Failures of the peer. Any other is the fault of the request, or is overload that a retry adds to.
_TRY_ANOTHER = (Outcome.MODEL_UNAVAILABLE, Outcome.SHUTTING_DOWN, Outcome.DEVICE_ERROR)

_TRIES_PER_LIST = 2
_AVOID_S = 30
_IDLE_S = 30
# A peer that has been silent for longer may be gone, and its address may be any other pod's.
_TRUST_S = 30
# How often a held request asks the directory, which limits its own calls to the API server.
_HOLD_POLL_S = 0.25
# A peer that has lost a model is listed for a few seconds more. If it goes on failing a request,
# the request may be the cause, and is held no longer.
_MAX_REFUSALS = 16
_ANY_MODEL = ""
# Requests are given up when the daemon has this long left, so that their callers can be told.
_STOP_MARGIN_S = 1

_log = logging.getLogger(__name__)


class PeerDirectory(Protocol):
    def declares(self, model: str) -> bool:
        """Whether the Kubernetes cluster is meant to serve it, on whichever nodes. No I/O."""

    def expects(self, model: str) -> bool:
        """Whether it was being served, and so should have a peer again soon. No I/O."""

    def sources(self) -> Mapping[str, str]:
        """The source of each model that it expects, by name. No I/O."""

    async def find(self, model: str, refresh: bool = False) -> Sequence[Peer]:
        """A few other daemons that have it ready. Never raises.

        `refresh` says that those given before have failed.
        """

    async def is_gone(self, peer: Peer) -> bool:
        """Whether its pod is known not to have that address any more. Never raises."""


@dataclass
class _OpenLink:
    link: Link
    requests: int = 0
    used_s: float = 0.0


@dataclass
class _Quota:
    requests: int = 0
    size_bytes: int = 0


@dataclass
class _Attempt:
    transport: type[Link]
    request: PeerRequest
    refusals: int = 0
    is_counted: bool = True
    has_no_alternative: bool = False
    has_relayed: bool = False  # Then another peer's answer would not be the rest of this one.

    async def relay(self, part: bytes) -> None:
        self.has_relayed = True
        await self.request.relay(part)


class Forwarder:
    """Use it from one event loop.

    `limits` are for all forwarded requests together, and again for all that are held until their
    model has a peer, so that one absent model keeps out no other's requests.
    """

    def __init__(
        self, peers: PeerDirectory, metrics: Metrics, credentials: Credentials, limits: QueueLimits
    ) -> None:
        self._peers, self._metrics, self._credentials = peers, metrics, credentials
        self._limits = limits
        self._links: dict[tuple[type[Link], Peer, Tls | None], _OpenLink] = {}
        self._failed_s: dict[tuple[Peer, str], float] = {}
        self._trusted_until_s: dict[Peer, float] = {}
        self._counted_models: set[str] = set()
        self._requests: set[asyncio.Timeout] = set()
        self._sending, self._held = _Quota(), _Quota()
        self._unused = asyncio.Event()
        self._draining = False
        self.sequences = SequenceRoutes()

    async def forward(
        self, transport: type[Link], request: PeerRequest, may_wait: Callable[[], bool]
    ) -> PeerReply | None:
        """For a request that this daemon cannot run. None means that no peer can either.

        While `may_wait`, it is held for a model that is expected back, up to the queue's timeout.
        """
        if FORWARDED_HEADER in request.headers:
            raise UnavailableModelError(f"this daemon cannot run model {quoted(request.model)}")
        goes_on = request.sequence is not None and not request.sequence.start
        if (self._draining and not goes_on) or not self._peers.declares(request.model):
            return None
        attempt, outcome = _Attempt(transport, request), Outcome.MODEL_UNAVAILABLE
        try:
            async with asyncio.timeout(None) as deadline:
                with self._tracked(deadline):
                    if request.sequence and goes_on:
                        reply = await self._go_on(attempt, request.sequence)
                    else:
                        reply = await self._send_or_hold(attempt, may_wait)
            if reply:
                outcome = Outcome.OK
            return reply
        except TimeoutError:
            outcome = Outcome.SHUTTING_DOWN
            raise ShuttingDownError() from None
        except BaseException as error:
            outcome = outcome_of(error)
            raise
        finally:
            if request.is_inference and attempt.is_counted:
                self._counted_models.add(request.model)
                self._metrics.forwards.labels(request.model, outcome).inc()

    async def prune_periodically(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_S)
            await self.prune(time.monotonic())

    async def prune(self, now_s: float) -> None:
        """Close idle links, and forget old failures and the series of undeclared models."""
        self.sequences.prune(now_s)
        self._failed_s = {key: at for key, at in self._failed_s.items() if now_s < at + _AVOID_S}
        self._trusted_until_s = {k: x for k, x in self._trusted_until_s.items() if now_s < x}
        for model in [each for each in self._counted_models if not self._peers.declares(each)]:
            self._counted_models.remove(model)
            self._metrics.forwards.remove_by_labels({"model": model})
        idle = [k for k, x in self._links.items() if not x.requests and now_s >= x.used_s + _IDLE_S]
        await asyncio.gather(*(self._links.pop(key).link.close() for key in idle))

    async def drain(self, time_left_s: Callable[[], float]) -> None:
        """Forward no more, and return when the requests under way have ended or been given up.

        Sequences that are in use get time to end first.
        """
        self._draining = True
        while self.sequences.is_any_in_use() and time_left_s() > _STOP_MARGIN_S + _HOLD_POLL_S:
            await asyncio.sleep(_HOLD_POLL_S)
        if math.isfinite(grace_s := time_left_s() - _STOP_MARGIN_S):
            for deadline in self._requests:
                deadline.reschedule(asyncio.get_running_loop().time() + grace_s)
        while self._requests:
            self._unused.clear()
            await self._unused.wait()
        await self.prune(float("inf"))

    @contextmanager
    def _tracked(self, deadline: asyncio.Timeout) -> Iterator[None]:
        self._requests.add(deadline)
        try:
            yield
        finally:
            self._requests.remove(deadline)
            if not self._requests:
                self._unused.set()

    @contextmanager
    def _admitted(self, request: PeerRequest, quota: _Quota) -> Iterator[None]:
        size_bytes = len(request.body)
        too_large = quota.requests and quota.size_bytes + size_bytes > self._limits.input_bytes
        if too_large or quota.requests >= self._limits.requests:
            if request.is_inference:
                self._metrics.refusals[Outcome.QUEUE_FULL].inc()
            raise QueueFullError("too many requests wait for other daemons; try again later")
        quota.requests += 1
        quota.size_bytes += size_bytes
        try:
            yield
        finally:
            quota.requests -= 1
            quota.size_bytes -= size_bytes

    async def _go_on(self, attempt: _Attempt, sequence: SequenceRequest) -> PeerReply | None:
        """Only the peer that started a sequence has its state, so no other is ever tried."""
        model = attempt.request.model
        if (peer := self.sequences.peer_of(model, sequence)) is None:
            raise UnknownSequenceError(sequence)
        attempt.has_no_alternative = True
        with self._admitted(attempt.request, self._sending):
            if reply := await self._ask(attempt, peer):
                return reply
        # The request may have run there or not, so the state is unknown even if the peer lives.
        self.sequences.forget(model, sequence)
        raise UnknownSequenceError(sequence, "the daemon that ran it was lost")

    async def _send_or_hold(
        self, attempt: _Attempt, may_wait: Callable[[], bool]
    ) -> PeerReply | None:
        request, until_s = attempt.request, time.monotonic() + (self._limits.timeout_s or math.inf)

        def is_worth_holding() -> bool:
            has_time = time.monotonic() < until_s and attempt.refusals < _MAX_REFUSALS
            return has_time and may_wait() and self._peers.expects(request.model)

        with self._admitted(request, self._sending):
            reply = await self._ask_peers(attempt)
        if not reply and is_worth_holding():
            with self._admitted(request, self._held):
                while not reply and is_worth_holding():
                    await asyncio.sleep(_HOLD_POLL_S)
                    reply = await self._ask_peers(attempt)
            attempt.is_counted = bool(reply) or may_wait()  # Or else this daemon answers it.
        return reply

    async def _ask_peers(self, attempt: _Attempt) -> PeerReply | None:
        """Peers that failed recently are tried last, after the directory is refreshed."""
        transport, model, tried = attempt.transport, attempt.request.model, set[Peer]()
        for refresh in (False, True):
            found = set(await self._peers.find(model, refresh)) - tried
            if not found and not tried:
                break
            ranked = sorted(found, key=lambda peer: self._rank(transport, peer, model))
            for peer in ranked[:_TRIES_PER_LIST]:
                if not refresh and self._last_failure_s(peer, model):
                    continue
                tried.add(peer)
                if reply := await self._ask(attempt, peer):
                    return reply
        return None

    def _rank(self, transport: type[Link], peer: Peer, model: str) -> tuple[float, int, float]:
        opened = self._links.get((transport, peer, self._credentials.tls))
        busy = opened.requests if opened else 0
        return self._last_failure_s(peer, model), busy, random.random()

    def _last_failure_s(self, peer: Peer, model: str) -> float:
        """0 if it has not failed lately."""
        at_s = max(self._failed_s.get((peer, each), 0.0) for each in (model, _ANY_MODEL))
        return at_s if time.monotonic() < at_s + _AVOID_S else 0.0

    async def _ask(self, attempt: _Attempt, peer: Peer) -> PeerReply | None:
        transport, request = attempt.transport, attempt.request
        if time.monotonic() >= self._trusted_until_s.get(peer, 0):
            if await self._peers.is_gone(peer):
                self._failed_s[peer, _ANY_MODEL] = time.monotonic()
                return None
            self._trusted_until_s[peer] = time.monotonic() + _TRUST_S
        tls = self._credentials.tls  # A renewed certificate gets new links.
        if (opened := self._links.get((transport, peer, tls))) is None:
            opened = self._links[transport, peer, tls] = _OpenLink(transport(peer, tls))
        opened.requests += 1
        try:
            reply = await opened.link.send(replace(request, relay=attempt.relay))
        except RelayedError as error:
            if error.outcome not in _TRY_ANOTHER or attempt.has_no_alternative:
                raise
            attempt.refusals += error.outcome is not Outcome.SHUTTING_DOWN
            self._failed_s[peer, request.model] = time.monotonic()
            if attempt.has_relayed:
                raise
            return None
        except UnreachableError as error:
            if not self._last_failure_s(peer, _ANY_MODEL):
                _log.warning("cannot reach the daemon at %s: %s", peer.host, error)
            self._failed_s[peer, _ANY_MODEL] = time.monotonic()
            if attempt.has_relayed:
                raise UnavailableModelError(
                    f"the daemon that ran model {quoted(request.model)} was lost in mid-stream; "
                    "send the request again"
                ) from None
            return None
        finally:
            opened.requests -= 1
            opened.used_s = time.monotonic()
        self._trusted_until_s[peer] = opened.used_s + _TRUST_S
        if request.sequence:
            self.sequences.answered(request.model, request.sequence, peer)
        for each in (request.model, _ANY_MODEL):
            self._failed_s.pop((peer, each), None)
        return reply
