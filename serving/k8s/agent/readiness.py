"""Keeps a new daemon unready while it lacks a model that was being served, to halt a rollout."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping

from daemonkit.backoff import Backoff
from daemonkit.k8s import ApiError
from npu.errors import quoted
from serving.k8s.agent.placement import Placement
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import ModelState, Phase

_log = logging.getLogger(__name__)

_MAX_NAMED = 3


class ReadinessGate:
    """It opens once, and stays open. Use it from one event loop.

    A model was being served if its status says so, or else a peer's report: the controller may be
    down. Any other model is waited for only until its first attempt ends, or a timeout.
    """

    def __init__(
        self,
        placement: Placement,
        declared: Callable[[str], NpuModel | None],
        peer_serves: Callable[[NpuModel], Awaitable[bool]],
        changed: asyncio.Event,
    ) -> None:
        self._placement, self._declared = placement, declared
        self._peer_serves, self._changed = peer_serves, changed
        self._was_served: dict[str, bool] = {}  # By uid, where it is known.
        self._logged: dict[str, str] = {}
        self.is_open = False
        self.waiting_for: tuple[str, ...] = ()
        self.has_settled = asyncio.Event()  # It is open, or the first attempts have not opened it.

    async def run(self, timeout_s: float) -> None:
        """Returns when it is open."""
        timeout = asyncio.create_task(asyncio.sleep(timeout_s))
        timeout.add_done_callback(lambda _: self._changed.set())
        try:
            while not await self._may_open(is_patient=not timeout.done()):
                await self._changed.wait()
        finally:
            timeout.cancel()
        self.is_open, self.waiting_for, self._placement.is_starting = True, (), False
        self.has_settled.set()

    async def _may_open(self, is_patient: bool) -> bool:
        self._changed.clear()
        lacking = self._placement.lacking()
        models = [model for name in lacking if (model := self._declared(name))]
        self._was_served |= {each.uid: True for each in models if each.was_served}
        required = [each.name for each in models if self._was_served.get(each.uid)]
        loading = [name for name, state in lacking.items() if state.phase is Phase.LOADING]
        # Never empty before it opens, or peers would stop forwarding to this daemon meanwhile.
        self.waiting_for = tuple(required or loading or lacking)[:_MAX_NAMED]
        if loading and is_patient:
            self._log_reasons({x: lacking[x] for x in required if x not in loading})
            return False
        if required:
            self._log_reasons({name: lacking[name] for name in required})
            self.has_settled.set()
            return False
        if unasked := [each for each in models if each.uid not in self._was_served]:
            await self._ask_peers(unasked)
            self._changed.set()
            return False
        if loading:
            _log.warning("turning ready with models still loading that no daemon has served")
        return True

    async def _ask_peers(self, models: list[NpuModel]) -> None:
        """With no answer, it is unknown whether the daemon may be ready."""
        backoff = Backoff(1, 15)
        for model in models:
            while model.uid not in self._was_served:
                try:
                    self._was_served[model.uid] = await self._peer_serves(model)
                except ApiError as error:
                    _log.warning("not ready: cannot ask which models peers serve: %s", error)
                    await asyncio.sleep(backoff.next_s())

    def _log_reasons(self, required: Mapping[str, ModelState]) -> None:
        for name, state in required.items():
            if self._logged.get(name) != (reason := state.message or "it is still loading"):
                self._logged[name] = reason
                _log.warning(
                    "not ready until model %s loads, as it was being served: %s",
                    quoted(name),
                    reason,
                )
