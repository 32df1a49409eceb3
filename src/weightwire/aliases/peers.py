"""What the variables say about meeting stock peers."""

from typing import NamedTuple

from weightwire.aliases.reading import given, value_of


class PeerDefaults(NamedTuple):
    port: int | None
    """Like `metadata_port`, it is a base to which the device's id is added."""
    metadata_port: int | None
    central: bool
    service: str | None
    """It may hold `{rank}`."""


def peer_defaults() -> PeerDefaults:
    pattern = given("MX_K8S_SERVICE_PATTERN") or "mx-sources"
    return PeerDefaults(
        value_of("MX_WORKER_GRPC_PORT"),
        value_of("MX_METADATA_PORT"),
        bool(value_of("MX_P2P_METADATA")),
        pattern if value_of("MX_METADATA_BACKEND") == "k8s-service" else None,
    )
