"""What every engine's queue has: its limits, and the errors of a request that is past them."""

import math
from dataclasses import dataclass

from npu.hardware.spec import MIB
from serving.core.config import QueuePolicy
from serving.errors import QueueFullError, QueueTimeoutError


@dataclass(frozen=True)
class QueueLimits:
    """How much may wait for one model, and how long. An empty queue takes a request of any size."""

    requests: int = 1024
    input_bytes: int = 256 * MIB
    timeout_s: float = 60.0  # 0 is no limit.

    @property
    def timeout_or_inf_s(self) -> float:
        return self.timeout_s or math.inf

    def tightened(self, policy: QueuePolicy) -> "QueueLimits":
        """A model's own policy can lower the operator's limits, and never raise them."""
        requests = min(self.requests, policy.max_requests or self.requests)
        timeout_s = min(self.timeout_or_inf_s, policy.timeout_s or math.inf)
        return QueueLimits(requests, self.input_bytes, timeout_s)

    def check_room(self, queued: int, queued_bytes: int, size_bytes: int) -> None:
        if queued >= self.requests or (queued and queued_bytes + size_bytes > self.input_bytes):
            raise QueueFullError(
                f"the model's queue is full, with {queued} requests and "
                f"{queued_bytes / MIB:.0f} MiB waiting; try again later"
            )


def timed_out(timeout_s: float) -> QueueTimeoutError:
    return QueueTimeoutError(f"the request waited for its timeout of {timeout_s:g} s")
