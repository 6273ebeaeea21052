"""What every task that takes audio needs: its programs on the card, and a clip's way through."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

from npu.compiler.compiled import CompiledModel
from npu.compiler.ir.graph import Graph
from npu.compiler.options import DEFAULT_PRECISION
from npu.compiler.passes.pack_weights import pack_panels, pool_constants
from npu.errors import ModelError
from npu.runtime.execution.model import LoadedModel
from npu.runtime.load import RunnableModel
from npu.tasks.audio.clips import Clip, decode_clip
from npu.tasks.audio.log_mel import LogMel, MelSettings, features_graph, levels_graph
from npu.tasks.audio.resampling import Resampler, filter_graph, resample_graph
from serving.core.tensors import Buffer
from serving.engines.engine import Engine
from serving.engines.failures import with_room
from serving.engines.unbatched.resumable import Finished, ResumableEngine, Steps
from serving.tasks.task import GraphPlacer, Task, TaskHost

MAX_DECODING_CPU_S = 30


def one_program(model: RunnableModel) -> LoadedModel:
    if not isinstance(model, LoadedModel):
        raise ModelError("a graph of its task has axes that are tied")
    return model


def _compiled(build: Callable[[Any], Graph], settings: Any) -> CompiledModel:
    return CompiledModel(*pool_constants(pack_panels(build(settings))), DEFAULT_PRECISION)


def load_resampler(placer: GraphPlacer, rate: int) -> Resampler:
    graphs = (placer.load_graph(_compiled, each, rate) for each in (filter_graph, resample_graph))
    return Resampler(rate, *map(one_program, graphs))


def load_log_mel(placer: GraphPlacer, settings: MelSettings) -> LogMel:
    graphs = (placer.load_graph(_compiled, x, settings) for x in (levels_graph, features_graph))
    return LogMel(settings, *map(one_program, graphs))


class AudioTask(Task):
    def start(self, host: TaskHost) -> Sequence[Engine]:
        self._host, scheduler = host, host.scheduler
        self._engine = ResumableEngine(scheduler.npc_clusters, host.limits, scheduler.wake)
        self._seconds = host.metrics.audio_seconds.labels(host.name, host.version)
        return [self._engine]

    def _decoded(self, file: Buffer) -> AbstractAsyncContextManager[Clip]:
        return self._host.decoders.decoded("audio", decode_clip, file, max_cpu_s=MAX_DECODING_CPU_S)

    async def _run(self, steps: Steps, clips: Sequence[Clip], card_bytes: int) -> Finished:
        """`card_bytes` is the most that the steps keep in DDR, which takes host memory too."""

        def reserving(*arguments: Any) -> Any:
            with self._host.memory.reserve(card_bytes, "the clip's tensors"):
                return (yield from steps(*arguments))

        run = partial(self._engine.run, reserving, sum(each.samples.nbytes for each in clips))
        finished = await with_room(self._host.make_room, run)
        self._seconds.inc(sum(each.duration_s for each in clips))
        self._host.count_inputs(len(clips))
        self._host.count_run(finished.run)
        self._host.count_result(finished.queue_ns, finished.run)
        return finished
