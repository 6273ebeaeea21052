"""How far a caller's transfer has got, by the kernel's counters, and whether that is fast enough.

Neither aiohttp nor gRPC reports what a caller has taken of an answer, and gRPC says nothing of a
message until it is whole.
"""

import socket
import struct
from dataclasses import dataclass
from typing import NamedTuple

MIN_BYTES_PER_S = 16 * 1024

# Of Linux's `struct tcp_info`: tcpi_bytes_acked, tcpi_bytes_received and tcpi_notsent_bytes.
_TCP_INFO = struct.Struct("120xQQ8xI")


class Traffic(NamedTuple):
    delivered_bytes: int = 0
    received_bytes: int = 0
    unsent_bytes: int = 0


def traffic_of(connection: socket.socket) -> Traffic:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return Traffic(*_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0")))


@dataclass
class Pace:
    """How far a transfer lags behind the minimum rate, which is what a timeout is compared with.

    A stall adds its whole length and a trickle nearly so. Speed makes up for a lag, but is not
    saved up for later.
    """

    checked_s: float
    moved_bytes: int
    lag_s: float = 0.0

    def update(self, now_s: float, moved_bytes: int) -> float:
        earned_s = (moved_bytes - self.moved_bytes) / MIN_BYTES_PER_S
        self.lag_s = max(self.lag_s + now_s - self.checked_s - earned_s, 0)
        self.checked_s, self.moved_bytes = now_s, moved_bytes
        return self.lag_s
