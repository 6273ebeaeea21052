"""The reconciler: makes the registry match the desired state of each model, whoever declares it."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from daemonkit.backoff import Backoff
from npu.errors import (
    CardFaultError,
    DeviceFullError,
    HostMemoryError,
    NpuError,
    StorageError,
    WorkerError,
    quoted,
)
from serving.errors import UnsettledError
from serving.models.registry import ModelRegistry
from serving.repository.spec import ModelSpec, with_members

_log = logging.getLogger(__name__)

# These are no fault of the model, which may load next time.
_TRANSIENT_ERRORS = (CardFaultError, DeviceFullError, StorageError, UnsettledError)
# Nor are these, but each attempt may cost a whole compilation, so repeated ones are spaced out.
_COSTLY_ERRORS = (HostMemoryError, WorkerError)
_FIRST_RETRY_S, _LONGEST_RETRY_S = 4, 300


@dataclass(frozen=True)
class Goal:
    """The desired state of one model. Its spec is read again at each attempt.

    A new `generation` replaces the old one without downtime. A new `uid` is another model that has
    taken the name, so the old one is unloaded first.
    """

    read_spec: Callable[[], ModelSpec]
    uid: str = ""
    generation: int = 0
    evictable: bool = False
    describe_error: Callable[[Exception], str] = str
    longest_retry_s: Callable[[], float] = lambda: math.inf


@dataclass(frozen=True)
class _Rejection:
    spec: ModelSpec
    error: NpuError
    until_s: float
    backoff: Backoff


class Reconciler:
    """A failed attempt leaves the old versions serving. Use it from one event loop.

    By a model's name, `reached` has the last goal that was loaded, and `errors` why the latest
    attempt failed. `changed` is set when either changes.
    """

    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self.reached: dict[str, Goal] = {}
        self.errors: dict[str, str] = {}
        self.changed = asyncio.Event()
        self._logged: dict[str, str] = {}
        self._rejected: dict[str, _Rejection] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._wanted: dict[str, ModelSpec] = {}  # The ensembles among those tasks' goals.
        self._attempt_ended = asyncio.Event()

    async def reconcile(self, name: str, goal: Goal | None) -> None:
        """Make one attempt, and raise if it fails. With no goal, the model is unloaded."""
        if goal is None or goal.uid != self.reached.get(name, goal).uid:
            self.reached.pop(name, None)
            await self._registry.remove(name)
        if goal is None:
            return
        try:
            await self._apply(goal.read_spec(), goal)
        except Exception as error:
            self.errors[name] = goal.describe_error(error)
            self.changed.set()
            raise

    def submit(
        self, name: str, goal: Goal | None, after: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Reconcile in the background, once `after` returns, and retry until that succeeds.

        Earlier work on the name is cancelled, even in the middle of a download.
        """

        async def converge() -> None:
            if after:
                await after()
            if goal:
                await self._retry_until_reached(name, goal)
            else:
                await self.reconcile(name, None)
            del self._tasks[name]
            self._wanted.pop(name, None)
            self._wake_ensembles()

        if outdated := self._tasks.get(name):
            outdated.cancel()
        self._wanted.pop(name, None)
        self.forget_failure(name)
        self._tasks[name] = asyncio.create_task(converge())

    def report(self, name: str, message: str) -> None:
        """Record a failure, and log it unless it only repeats the last one."""
        self.errors[name] = message
        if self._logged.get(name) != message:
            self._logged[name] = message
            _log.error("%s", message)

    def forget_failure(self, name: str) -> None:
        """The next attempt is made, and logged, as if it were the first."""
        for each in (self.errors, self._logged, self._rejected):
            each.pop(name, None)
        self.changed.set()

    async def close(self) -> None:
        """Cancel the work in the background."""
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _retry_until_reached(self, name: str, goal: Goal) -> None:
        backoff = Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S)
        members: tuple[str, ...] = ()
        with suppress(NpuError):  # The attempt reports it.
            if members := (spec := goal.read_spec()).config.members:
                self._wanted[name] = spec
        while True:
            while self._awaits_a_member(name, members):
                await self._attempt_ended.wait()
            before = list(map(self.reached.get, members))
            try:
                return await self.reconcile(name, goal)
            except Exception as error:  # Nothing in one model may end its retries.
                _log.error("model %s: %s", quoted(name), goal.describe_error(error))
            self._wake_ensembles()
            with suppress(TimeoutError):  # An ensemble is retried as soon as a member changes.
                async with asyncio.timeout(min(backoff.next_s(), goal.longest_retry_s())):
                    while list(map(self.reached.get, members)) == before:
                        await self._attempt_ended.wait()

    def _awaits_a_member(self, name: str, members: Sequence[str]) -> bool:
        """Whether one is in its first attempt, and is not itself waiting for this ensemble."""
        is_loading = any(each in self._tasks and each not in self.errors for each in members)
        return is_loading and name not in with_members(members, self._wanted.get)

    def _wake_ensembles(self) -> None:
        self._attempt_ended.set()
        self._attempt_ended = asyncio.Event()

    async def _apply(self, spec: ModelSpec, goal: Goal) -> None:
        """A spec that the compiler has rejected is not tried again until it changes."""

        def switched() -> None:
            self.reached[spec.name] = goal
            self.forget_failure(spec.name)

        last = self._rejected.get(spec.name)
        last = last if last and last.spec == spec else None
        if last and time.monotonic() < last.until_s:
            raise last.error.with_traceback(None)
        try:
            await self._registry.apply(spec, goal.evictable, switched)
        except NpuError as error:
            # Only a repository's files have a stamp. Any other source may change unseen.
            is_stamped = all(source.stamp for source in spec.versions.values())
            # An ensemble may load once its members have changed.
            if is_stamped and not spec.config.steps and not isinstance(error, _TRANSIENT_ERRORS):
                backoff = last.backoff if last else Backoff(_FIRST_RETRY_S, _LONGEST_RETRY_S)
                wait_s = math.inf
                if isinstance(error, _COSTLY_ERRORS):
                    wait_s = backoff.next_s() if last else 0
                until_s = time.monotonic() + wait_s
                self._rejected[spec.name] = _Rejection(spec, error, until_s, backoff)
            raise
