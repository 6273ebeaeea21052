"""What to do when a run fails: move it to another NPC cluster, make room, or pass the error on."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from npu.errors import (
    CardFaultError,
    DeviceFullError,
    DeviceMemoryError,
    HostMemoryError,
    InputError,
    NpuError,
)
from npu.hardware.access.holder import HeldCluster
from npu.runtime.load import RunnableModel

ERRORS_OF_INPUTS = (InputError, DeviceMemoryError, HostMemoryError)

_Result = TypeVar("_Result")


def with_failover(
    model: RunnableModel, leased: HeldCluster, run: Callable[[HeldCluster | None], _Result]
) -> _Result:
    """For work that has no state. `run` gets the NPC cluster to run on, or None for any."""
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


async def with_room(
    make_room: Callable[[], Awaitable[bool]], run: Callable[[], Awaitable[_Result]]
) -> _Result:
    """Repeat `run` while DDR is full, and `make_room` says that it has evicted a model."""
    while True:
        try:
            return await run()
        except DeviceFullError:
            if not await make_room():
                raise


def without_frames(error: Exception) -> Exception:
    """For a job's future. The frames have that job: a reference cycle that would keep its inputs.

    An unexpected error keeps them, for the log.
    """
    if isinstance(error, NpuError):
        error.__traceback__ = error.__context__ = error.__cause__ = None
    return error
