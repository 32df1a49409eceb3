"""What the coordinator's port puts up with."""

import resource

MAX_CALLS = 10_000
MAX_CONNECTIONS = 20_000
MAX_UNSPOKEN_CALLS = 2048  # Those whose request has yet to arrive. Each has a thread.
REQUEST_SECONDS = 30.0
HANDSHAKE_SECONDS = 10.0

_IDLE_SECONDS = 300
_PING_SECONDS, _PONG_SECONDS = 120, 60
_CALLS_PER_CONNECTION = 4096


def room_for_connections() -> int:
    """The usual soft limit is 1,024 files, so it is raised. A quarter is kept for all else."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = -(-MAX_CONNECTIONS * 4 // 3)
    files = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < files:
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, hard))
    return files * 3 // 4


def options_for(connections: int) -> tuple[tuple[str, int], ...]:
    return (
        ("grpc.so_reuseport", 0),  # Or two coordinators would share a port and split the fleet.
        # By default gRPC hangs up on a client that pings while idle, or more than once in 5 min.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        # By default gRPC cancels calls at random once 1,000 have yet to be taken up, as in a burst.
        ("grpc.server.max_pending_requests", MAX_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
        ("grpc.max_allowed_incoming_connections", connections),
        ("grpc.max_concurrent_streams", _CALLS_PER_CONNECTION),
        ("grpc.server_handshake_timeout_ms", int(1000 * HANDSHAKE_SECONDS)),
        ("grpc.max_connection_idle_ms", 1000 * _IDLE_SECONDS),
        ("grpc.keepalive_time_ms", 1000 * _PING_SECONDS),
        ("grpc.keepalive_timeout_ms", 1000 * _PONG_SECONDS),
    )
