"""Handles a launch's outcome: the FP32 retry after an overflow, INT8 clipping, and errors."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

from npu.errors import (
    DeviceError,
    Fp16OverflowError,
    InputError,
    KernelError,
    NpuError,
    RunCancelledError,
    quoted,
)
from npu.forks import fork_safe
from npu.isa.origins import node_of, source_of
from npu.isa.status import LaunchResult, Status

logger = logging.getLogger(__name__)

_ADVICE = "`stc hpaa --fix` finds the nodes to keep in FP32"
# Calibration trades a few outliers for a finer scale, so some clipping is normal.
UNUSUAL_CLIPPING = 0.01

_Result = TypeVar("_Result")


class RangeGuard:
    """A model's policy for FP16 overflow and INT8 clipping, with counts of both.

    Neither affects any other run. Each is logged the first time.
    """

    def __init__(self, strict_fp16: bool = False) -> None:
        self.overflows = 0
        self.overflowed_node: str | None = None
        self.quantised = self.clipped = 0
        self._strict, self._has_warned = strict_fp16, False
        self._lock = fork_safe(threading.Lock())

    def run(self, attempt: Callable[[bool], _Result], retry_in_fp32: bool = True) -> _Result:
        """Call `attempt(half)`, which is the whole run, so that no result mixes two precisions.

        Without `retry_in_fp32` an overflow is not counted, because the caller will retry it.
        """
        try:
            return attempt(True)
        except Fp16OverflowError as error:
            if not retry_in_fp32:
                raise
            with self._lock:
                is_first, self.overflowed_node = not self.overflows, error.origin
                self.overflows += 1
            if self._strict:
                raise
            if is_first:
                logger.warning(
                    "node %s overflows FP16; every run in which it does is repeated in FP32; %s",
                    quoted(error.origin),
                    _ADVICE,
                )
        return attempt(False)

    def count_clipping(self, clipped: int, quantised: int) -> None:
        """Add the counts from one launch of a calibrated INT8 program."""
        with self._lock:
            self.clipped, self.quantised = self.clipped + clipped, self.quantised + quantised
            should_warn = clipped > UNUSUAL_CLIPPING * quantised and not self._has_warned
            self._has_warned |= should_warn
        if should_warn:
            logger.warning(
                "%.1f%% of a run's activations were outside their calibrated INT8 ranges and were "
                "clipped; calibrate the model on samples like these inputs",
                100 * clipped / quantised,
            )


def failure(outcome: LaunchResult) -> NpuError:
    """The error to raise for a launch that did not succeed."""
    # A custom kernel chooses its own types, so it would only overflow again in a repeated run.
    if outcome.status is Status.OVERFLOW and (source := source_of(outcome.origin)):
        return KernelError(
            f"{source}: a value is too large for FP16; assign it to a float32 tile "
            f"(node {quoted(node_of(outcome.origin))})"
        )
    if outcome.status is Status.OVERFLOW:
        problem = f"node {quoted(outcome.origin)} overflows FP16 on these inputs; {_ADVICE}"
        return Fp16OverflowError(problem, outcome.origin)
    if outcome.status is Status.BAD_INDEX:
        return InputError(
            f"node {quoted(outcome.origin)}: index {outcome.index} is out of range: "
            f"expected {outcome.allowed.start} to {outcome.allowed.stop - 1}"
        )
    if outcome.status is Status.CANCELLED:
        return RunCancelledError("the run was cancelled")
    return DeviceError(f"the run stopped with the status {outcome.status.name}")
