"""The one place that loads a compiled model on NPC clusters."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, field
from functools import partial

from npu.compiler.compiled import CompiledModel
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from npu.runtime.execution.model import LoadedModel
from npu.runtime.programs.cache import ProgramCache, ProgramFactory
from npu.runtime.programs.executables import make_executable


@dataclass(frozen=True)
class LoadTarget:
    """The clusters that a run may take, its host threads, and whether an FP16 overflow fails it.

    `budget` is charged for a model's arenas and outputs, and for its weights, apart from the
    `shared_bytes` that another loaded model has charged already.
    """

    clusters: Sequence[HeldCluster]
    threads: int | None = None
    strict_fp16: bool = False
    budget: MemoryBudget = field(default_factory=MemoryBudget)
    shared_bytes: int = 0

    def load(
        self,
        compiled: CompiledModel,
        make: ProgramFactory | None = None,
        *,
        looped: bool = False,
        held_bytes: int | None = None,
    ) -> LoadedModel:
        """Reserve DDR for the model's weights on each cluster, until the model is closed.

        Args:
            make: compiles its programs. By default, scheduled programs for the JIT.
            looped: whether `make` can give looped programs.
            held_bytes: the DDR to reserve, if these clusters hold only some of the weights.
        """
        return LoadedModel(
            compiled,
            self.clusters,
            self.threads,
            make or partial(make_executable, compiled, "jit"),
            strict_fp16=self.strict_fp16,
            looped=looped,
            held_bytes=held_bytes,
            budget=self.budget,
            shared_bytes=self.shared_bytes,
        )


class TransientModel:
    """A model that is loaded for each call, so that caching it keeps its programs but no DDR."""

    def __init__(self, compiled: CompiledModel, executor: str = "jit") -> None:
        self.compiled = compiled
        self._programs = ProgramCache(partial(make_executable, compiled, executor))

    def loaded_on(self, cluster: HeldCluster) -> AbstractContextManager[LoadedModel]:
        return closing(LoadTarget([cluster]).load(self.compiled, self._programs.get))
