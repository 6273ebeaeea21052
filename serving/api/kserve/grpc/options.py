"""What gRPC's core is told about its connections."""

import math

from serving.core.connection_limits import ConnectionLimits
from serving.peers.links import PING_INTERVAL_S

# Calls that gRPC holds until the event loop takes them. Past its default of 1,000, or after 30 s,
# it ends them as CANCELLED, which no client retries. A full queue says UNAVAILABLE.
MAX_PENDING_CALLS = 65_536
_PENDING_TIMEOUT_S = 3600

# What a caller may send on a call that is not being read. gRPC's own choice starts at 4 MiB, and
# nothing could be charged for it. A call that is being read has a MiB more.
_WINDOW_BYTES = 1024 * 1024

_MAX_OPTION = 2**31 - 1  # The options are C integers, and this one means no limit.


def server_options(
    limits: ConnectionLimits, max_message_bytes: int, max_connections: int
) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", min(max_message_bytes, _MAX_OPTION)),
        ("grpc.enable_channelz", 0),  # Nothing serves its counts, which every call would pay for.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
        ("grpc.http2.max_frame_size", _WINDOW_BYTES),
        # gRPC would inflate a message on the event loop, before there is memory for it.
        ("grpc.per_message_decompression", 0),
        ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
        ("grpc.server_max_unrequested_time_in_server", _PENDING_TIMEOUT_S),
        # Otherwise a second daemon on the same port would quietly take half of the connections.
        ("grpc.so_reuseport", 0),
        ("grpc.max_allowed_incoming_connections", min(max_connections, _MAX_OPTION)),
        ("grpc.server_handshake_timeout_ms", _milliseconds(limits.read_timeout_s)),
        ("grpc.max_connection_idle_ms", _milliseconds(limits.idle_timeout_s)),
        # gRPC's grace is endless by default, so that no call is cut.
        ("grpc.max_connection_age_ms", _milliseconds(limits.max_age_s)),
        ("grpc.keepalive_time_ms", _milliseconds(limits.keepalive_s)),
        ("grpc.keepalive_permit_without_calls", 1),
        # Peers send keepalive pings this often.
        ("grpc.http2.min_ping_interval_without_data_ms", PING_INTERVAL_S * 1000 // 2),
    ]


def _milliseconds(time_s: float) -> int:
    return math.ceil(min(time_s * 1000 or math.inf, _MAX_OPTION))
