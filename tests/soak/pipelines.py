"""Sequences of a stateful model, and an ensemble whose member is replaced."""

import asyncio
import itertools
import shutil

import numpy as np
from tritonclient.utils import InferenceServerException

from tests.soak.callers import UNANSWERED_S
from tests.soak.ledger import RefusalError
from tests.soak.workload import Case
from tests.support.daemons import triton_inputs
from tests.support.serving import pipelines
from tests.support.serving.rig import put_model

MODELS = ("history", "diamond", "double", "triple", "add")  # An ensemble is unloaded first.
_IDLE_S, _LARGEST_BURST, _LONGEST = 5, 8, 12


def put_models(root):
    put_model(root, "history", pipelines.history(), config=pipelines.history_config(_IDLE_S))
    pipelines.put_diamond(root)


class Pipelines:
    """`sequences`, `ensembles` and `reloads` are endless series, as those of `Events` are."""

    NAMES = frozenset({"sequences", "ensembles", "member and stateful model reloaded"})

    def __init__(self, client, root, ledger, random):
        self._client, self._root, self._ledger, self._random = client, root, ledger, random
        self._ids = itertools.count(1)

    async def sequences(self):
        while True:
            await self._burst(self._sequence)
            yield "sequences"

    async def ensembles(self):
        while True:
            await self._burst(self._ensemble)
            yield "ensembles"

    async def reloads(self):
        """A member's new version excuses nothing."""
        for version in itertools.count(2):
            put_model(self._root, "double", pipelines.affine(2), version)
            shutil.rmtree(self._root / "double" / str(version - 1))
            await self._client.load_model("double", client_timeout=UNANSWERED_S)
            await self._ledger.reload(self._client, "history", UNANSWERED_S)
            yield "member and stateful model reloaded"

    async def _burst(self, call):
        await asyncio.gather(*(call() for _ in range(self._random.randint(1, _LARGEST_BURST))))

    async def _infer(self, model, feeds, expected, **options):
        inputs = triton_inputs(feeds)
        result = await self._client.infer(model, inputs, client_timeout=UNANSWERED_S, **options)
        if not np.array_equal(found := result.as_numpy("y"), expected):
            self._ledger.problems.append(f"{model} {options} gave {found}, not {expected}")

    def _refused(self, model, sent_s, error):
        refusal = RefusalError(error.status().removeprefix("StatusCode."), error.message())
        self._ledger.refused("grpc", Case(model, {}), sent_s, refusal, has_deadline=False)

    async def _ensemble(self):
        x = np.float32(self._random.choices(range(100), k=2)).reshape(1, 2)
        sent_s = self._ledger.clock()
        try:
            await self._infer("diamond", {"x": x}, 5 * x + 1)
            self._ledger.endings["ensemble answered"] += 1
        except InferenceServerException as error:
            self._refused("diamond", sent_s, error)

    async def _sequence(self):
        """One in five is left to idle out."""
        ledger, random, name = self._ledger, self._random, next(self._ids)
        values, ends = (
            random.choices(range(10), k=random.randint(1, _LONGEST)),
            random.random() > 0.2,
        )
        started_s = sent_s = ledger.clock()
        for count, value in enumerate(values, 1):
            flags = {"sequence_start": count == 1, "sequence_end": ends and count == len(values)}
            earlier_s, sent_s, expected = sent_s, ledger.clock(), pipelines.after(values[:count])
            try:
                feeds = {"id": np.int64([[value]])}
                await self._infer("history", feeds, expected, sequence_id=name, **flags)
            except InferenceServerException as error:
                was_harmed = any(
                    ledger.is_excused(x, started_s) for x in ("state", "card", "history")
                )
                has_idled = ledger.clock() - earlier_s >= _IDLE_S
                if "is not active" in error.message() and (was_harmed or has_idled):
                    ledger.endings["sequence lost"] += 1
                else:
                    self._refused("history", sent_s, error)
                return
        ledger.endings["sequence finished"] += 1
