"""What the coordinator's port puts up with."""

MAX_CALLS = 10_000

OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or two coordinators would share a port and split the fleet.
    # By default gRPC hangs up on a client that pings while idle, or oftener than every 5 minutes.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    # By default gRPC cancels calls at random once 1,000 have yet to be taken up, as in a burst.
    ("grpc.server.max_pending_requests", MAX_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS),
)
