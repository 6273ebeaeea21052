"""Language models in a rig, whose steps a test can let through one by one."""

import asyncio
import threading
from contextlib import aclosing

from npu.generation.requests import GenerationRequest, Sampling
from npu.generation.scheduling.step import Step
from tests.support.checkpoints import write_checkpoint
from tests.support.serving.configs import parameters_text
from tests.support.serving.rig import DirectCall, until


def put_language_model(root, name, version=1, config="", seed=0, **parameters):
    write_checkpoint(root / name / str(version), seed=seed)
    (root / name / "config.pbtxt").write_text(f"{config}\n{parameters_text(**parameters)}")


def request(prompt_length=5, max_tokens=12, first=10, **sampling):
    prompt = tuple(range(first, first + prompt_length))
    sampling = {"temperature": 0, "ignore_eos": True} | sampling
    return GenerationRequest(prompt, Sampling(max_tokens, **sampling))


class Caller:
    """It calls through the data plane, and keeps the tokens that it has got."""

    def __init__(self, rig, name, asked):
        self.tokens, self.may_read = [], asyncio.Event()
        self.may_read.set()

        async def read(model, _):
            async with aclosing(model.generator.generate(asked)) as deltas:
                async for delta in deltas:
                    self.tokens += delta.tokens
                    await self.may_read.wait()
            return self.tokens

        self.task = asyncio.ensure_future(rig.plane.infer(read, DirectCall(name, "")))

    def __await__(self):
        return self.task.__await__()


class Steps:
    """While it is shut, each step waits on its thread until it is let through."""

    def __init__(self, monkeypatch):
        self.npc_clusters = []  # Of each step that has begun.
        self._allowed, self._changed = float("inf"), threading.Condition()
        run = Step.run

        def gated(step):
            with self._changed:
                self.npc_clusters.append(step.npc_cluster.id.index)
                number = len(self.npc_clusters)
                self._changed.wait_for(lambda: number <= self._allowed)
            run(step)

        monkeypatch.setattr(Step, "run", gated)

    async def hold_after(self, count):
        """Let so many more steps through. It returns when the next one waits."""
        self._allow(min(self._allowed, len(self.npc_clusters)) + count)
        await until(lambda: len(self.npc_clusters) > self._allowed)

    def open(self):
        self._allow(float("inf"))

    def _allow(self, count):
        with self._changed:
            self._allowed = count
            self._changed.notify_all()
