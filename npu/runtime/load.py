"""Loads a model on the visible NPC clusters, split across several of them if that is asked for."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.compiler.general import may_ignore_inputs
from npu.compiler.multicluster.plan import SplitPlan, plan_split
from npu.compiler.options import DEFAULT_OPTIONS, CompileOptions
from npu.errors import DeviceError, check_positive, check_threads
from npu.hardware.access.holder import HeldCluster, held_clusters
from npu.hardware.spec import CardSpec
from npu.runtime.dispatch import DispatchingModel, PlacedModel
from npu.runtime.execution.load_target import LoadTarget
from npu.runtime.loading.models import ModelSource, open_model
from npu.runtime.multicluster.batches import BatchSplit
from npu.runtime.multicluster.layers import LayerSplit
from npu.runtime.programs.cache import ProgramFactory, make_program
from npu.runtime.programs.executables import check_executor

logger = logging.getLogger(__name__)

RunnableModel = PlacedModel | DispatchingModel
# The plan of a model's split, and what compiles its programs under that plan.
Planned = tuple[SplitPlan, ProgramFactory]
Loader = Callable[[CompiledModel], RunnableModel]


def load_model(
    model: ModelSource,
    options: CompileOptions = DEFAULT_OPTIONS,
    *,
    clusters: int = 1,
    threads: int | None = None,
    executor: str = "jit",
    strict_fp16: bool = False,
) -> RunnableModel:
    """Open a model and load it on every visible cluster. Each run takes `clusters` of them."""
    return loader(clusters, threads, executor, strict_fp16)(open_model(model, options))


def loader(clusters: int, threads: int | None, executor: str, strict_fp16: bool) -> Loader:
    """What loads a compiled model so. The arguments are checked now, before any compilation."""
    check_threads(threads)
    check_executor(executor)
    held = held_clusters(os.environ)
    spec = spec_to_plan_for(clusters, held)

    def planner(compiled: CompiledModel, count: int) -> Planned:
        plan = plan_split(compiled, count, spec)
        return plan, partial(make_program, plan.applied_to(compiled), executor)

    target = LoadTarget(held, threads, strict_fp16)
    return partial(place_model, planner=planner, count=int(clusters), target=target)


def spec_to_plan_for(count: int, held: Sequence[HeldCluster]) -> CardSpec:
    """Check `count`, and return the spec with the least DDR, so that any part fits anywhere."""
    check_positive("clusters", count)
    if count > len(held):
        raise DeviceError(
            f"clusters={count}, but this process holds only {len(held)}; "
            "ask for fewer, or give it more cards or clusters"
        )
    return min((cluster.spec for cluster in held), key=lambda spec: spec.ddr_bytes)


def place_model(
    compiled: CompiledModel,
    planner: Callable[[CompiledModel, int], Planned],
    count: int,
    target: LoadTarget,
) -> RunnableModel:
    """Load a model for runs that take `count` clusters. Its general graph is loaded lazily."""
    plan, make = planner(compiled, count)
    usual = _place(compiled, plan, make, target)

    def load_general() -> PlacedModel:
        general = compiled.generalised()
        is_shared = np.may_share_memory(general.weights, compiled.weights)
        beside = replace(target, shared_bytes=len(compiled.weights) if is_shared else 0)
        if plan.parts:  # Its own cuts may fall elsewhere, so it cannot share their DDR.
            return _place(general, *planner(general, count), beside)
        # Every cluster has the usual weights already. No one axis is its batch, so it is not split.
        own_bytes = len(general.weights) - len(compiled.weights)
        _, make = planner(general, 1)
        return beside.load(general, make, looped=True, held_bytes=own_bytes)

    if not compiled.make_general:
        return usual
    return DispatchingModel(usual, load_general, may_ignore_inputs(compiled.graph))


def _place(
    compiled: CompiledModel, plan: SplitPlan, make: ProgramFactory, target: LoadTarget
) -> PlacedModel:
    if plan.warning:
        logger.warning("%s", plan.warning)
    if plan.parts:
        return LayerSplit(compiled, plan.parts, make, target)
    if plan.shares > 1:
        return BatchSplit(compiled, plan.shares, make, target)
    return target.load(compiled, make, looped=True)
