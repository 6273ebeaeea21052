"""Runs work that has no state on another NPC cluster, if its own dies or is full."""

from collections.abc import Callable
from typing import TypeVar

from npu.errors import CardFaultError, DeviceFullError
from npu.hardware.access.holder import HeldCluster
from npu.runtime.load import RunnableModel

_Result = TypeVar("_Result")


def with_failover(
    model: RunnableModel, leased: HeldCluster, run: Callable[[HeldCluster | None], _Result]
) -> _Result:
    """`run` gets the NPC cluster on which to run the model, or None for any."""
    named = leased if model.clusters_per_run == 1 else None
    for _ in range(model.cluster_count):
        try:
            return run(named)
        except DeviceFullError:
            if named is None or model.cluster_count == 1:
                raise
        except CardFaultError:
            if not model.can_run():
                raise
        named = None
    return run(None)
