"""Makes the catalog hold the NPUModels that are meant for this node. Each has a task of its own."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import replace

from daemonkit.backoff import Backoff
from npu.errors import ModelError, NpuError, quoted
from npu.sources.access import Access
from serving.k8s.npu_model import NpuModel
from serving.k8s.report import ModelState, Phase
from serving.models.registry import Catalog
from serving.telemetry.redaction import without_credentials

_log = logging.getLogger(__name__)

_MAX_MESSAGE_CHARACTERS = 400
# Time for a report to be written, and for the daemons that read the last one to ask again.
_NOTICE_S = 3


class Keeper:
    """`reserved` names belong to the daemon's own models. Use it from one event loop."""

    def __init__(
        self,
        catalog: Catalog,
        access: Access,
        reserved: Collection[str],
        has_keeper: Callable[[NpuModel], Awaitable[bool]],
    ) -> None:
        self._catalog, self._access, self._reserved = catalog, access, reserved
        self._has_keeper = has_keeper
        self._goals: dict[str, tuple[NpuModel, bool]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._loaded: dict[str, NpuModel] = {}
        self._changed = asyncio.Event()
        self.states: dict[str, ModelState] = {}

    def pursue(self, models: Mapping[str, NpuModel], node_labels: Mapping[str, str]) -> None:
        """Take the whole of what is declared, and act on what has changed."""
        before, self._goals = self._goals, {}
        for name, model in models.items():
            meant = model.is_meant_for(node_labels)
            self._goals[name] = (replace(model, unplaced=False) if meant else model, meant)
        for name in before.keys() - models.keys():
            self._start(name, None)
        for name, (model, meant) in self._goals.items():
            if before.get(name) != (model, meant):
                self._start(name, model, meant)
        self._changed.set()

    def states_now(self) -> dict[str, ModelState]:
        """`states`, but a model that has lost one of its parts to a fault answers nothing."""
        states = dict(self.states)
        if self._catalog.has_working_cluster():  # Otherwise the whole daemon is unhealthy.
            for name, state in self.states.items():
                if name in self._catalog and not self._catalog.can_run(name):
                    states[name] = _without_a_part(state)
        return states

    async def until_all_tried(self) -> None:
        while any(state.phase is Phase.LOADING for state in self.states.values()):
            self._changed.clear()
            await self._changed.wait()

    async def close(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    def _start(self, name: str, model: NpuModel | None, meant: bool = False) -> None:
        """What was being done for the name is given up, even in the middle of a download."""
        if outdated := self._tasks.pop(name, None):
            outdated.cancel()
        self.states.pop(name, None)
        if model and (meant or name in self._loaded):
            self._note(model, Phase.LOADING if meant else Phase.LEAVING)
        if meant or name in self._loaded:
            self._tasks[name] = asyncio.create_task(self._reach(name, model, meant))

    async def _reach(self, name: str, model: NpuModel | None, meant: bool) -> None:
        loaded = self._loaded.get(name)
        if loaded and (model is None or model.uid != loaded.uid):
            await self._unload(name)
        if model and meant:
            await self._load(model)
        elif model:
            await self._hand_over(model)
        del self._tasks[name]

    async def _load(self, model: NpuModel) -> None:
        def switched() -> None:
            self._loaded[model.name] = model
            self._note(model, Phase.READY)

        backoff = Backoff(4, 300)
        while True:
            try:
                if model.name in self._reserved:
                    raise ModelError(
                        f"the daemon's command line (the chart's serving.models) already has a "
                        f"model named {quoted(model.name)}; give the NPUModel another name"
                    )
                await self._catalog.apply(model.model_spec(self._access), on_switch=switched)
                return
            except Exception as error:  # Nothing in one model may end its retries.
                text = str(error) if isinstance(error, NpuError) else repr(error)
                message = fit_to_publish(text, (token for _, token in self._access.tokens))
                _log.error("model %s: %s", quoted(model.name), message)
                self._note(model, Phase.FAILED, message)
            await asyncio.sleep(backoff.next_s())

    async def _hand_over(self, model: NpuModel) -> None:
        """Go on serving until requests have somewhere else to go, if they ever will."""
        backoff = Backoff(_NOTICE_S, 30)
        while model.name in self._loaded and not model.unplaced:
            await asyncio.sleep(backoff.next_s())
            if await self._has_keeper(model):
                break
        self.states.pop(model.name, None)
        await asyncio.sleep(0 if model.unplaced else _NOTICE_S)
        await self._unload(model.name)

    async def _unload(self, name: str) -> None:
        if self._loaded.pop(name, None):
            await self._catalog.remove(name)

    def _note(self, model: NpuModel, phase: Phase, message: str = "") -> None:
        loaded = self._loaded.get(model.name)
        serving = loaded.generation if loaded and loaded.uid == model.uid else 0
        self.states[model.name] = ModelState(model.uid, model.generation, phase, serving, message)
        self._changed.set()


def _without_a_part(state: ModelState) -> ModelState:
    if state.phase is not Phase.READY:
        return ModelState(state.uid, state.generation, state.phase, 0, state.message)
    message = "it is split by layers, and an NPC cluster that holds a part of it has a fault"
    return ModelState(state.uid, state.generation, Phase.FAILED, 0, message)


def fit_to_publish(text: str, secrets: Iterable[str]) -> str:
    """One short line. Libraries and servers quote addresses and headers in their errors."""
    for secret in secrets:
        text = text.replace(secret, "...")
    text = re.sub(r"(?<=Bearer )[^\s'\"]+", "...", text)
    text = without_credentials(text)
    text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
    if len(text) <= _MAX_MESSAGE_CHARACTERS:
        return text
    half = _MAX_MESSAGE_CHARACTERS // 2 - 3  # The reason comes last, after a long address.
    return f"{text[:half]} ... {text[-half:]}"
