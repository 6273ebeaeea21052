"""Loads a model for runs that take one cluster, or several."""

import logging
import os
from collections.abc import Sequence
from functools import partial

from npu.compiler.compiled import CompiledModel
from npu.compiler.options import DEFAULT_OPTIONS, CompileOptions
from npu.compiler.split.plan import Plan, plan_split
from npu.errors import DeviceError, check_positive
from npu.hardware.holder import HeldCluster, held_clusters
from npu.hardware.spec import CardSpec
from npu.runtime.executables import check_executor
from npu.runtime.loading import ModelSource, open_model
from npu.runtime.model import LoadedModel
from npu.runtime.programs import Make, make_program
from npu.runtime.split.batches import BatchSplit
from npu.runtime.split.layers import LayerSplit
from npu.runtime.split.model import SplitModel
from npu.runtime.threads import check_threads

logger = logging.getLogger(__name__)

RunnableModel = LoadedModel | SplitModel


def load_model(
    model: ModelSource,
    options: CompileOptions = DEFAULT_OPTIONS,
    *,
    clusters: int = 1,
    threads: int | None = None,
    executor: str = "jit",
    strict_fp16: bool = False,
) -> RunnableModel:
    """On the clusters that the environment makes visible, of which a run takes `clusters`."""
    check_threads(threads)
    check_executor(executor)
    held = held_clusters(os.environ)
    spec = spec_to_plan_for(clusters, held)
    compiled = open_model(model, options)
    plan = plan_split(compiled, int(clusters), spec)
    make = partial(make_program, plan.applied_to(compiled), executor)
    return place_model(compiled, plan, held, threads, make, strict_fp16)


def spec_to_plan_for(count: int, held: Sequence[HeldCluster]) -> CardSpec:
    """That with the least DDR, so that any cluster can take any part. It checks `count`."""
    check_positive("clusters", count)
    if count > len(held):
        raise DeviceError(
            f"clusters={count}, but this process holds only {len(held)}; "
            "ask for fewer, or give it more cards or clusters"
        )
    return min((cluster.spec for cluster in held), key=lambda spec: spec.ddr_bytes)


def place_model(
    compiled: CompiledModel,
    plan: Plan,
    held: Sequence[HeldCluster],
    threads: int | None,
    make: Make,
    strict_fp16: bool,
) -> RunnableModel:
    """`make` must be for the model with the plan applied to it."""
    if plan.warning:
        logger.warning("%s", plan.warning)
    if plan.parts:
        return LayerSplit(compiled, plan.parts, held, threads, make, strict_fp16)
    if plan.shares > 1:
        return BatchSplit(compiled, plan.shares, held, threads, make, strict_fp16)
    return LoadedModel(compiled, held, threads, make, strict_fp16, loops=True)
