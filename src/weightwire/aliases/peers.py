"""What the variables say about meeting stock peers."""

import os
from typing import NamedTuple


class PeerDefaults(NamedTuple):
    port: int | None
    metadata_port: int | None
    central: bool
    service: str | None


def peer_defaults() -> PeerDefaults:
    given = {name: value.strip() for name, value in os.environ.items()}
    ports = (given.get(name, "") for name in ("MX_WORKER_GRPC_PORT", "MX_METADATA_PORT"))
    port, metadata_port = (int(text) if text.isdecimal() else None for text in ports)
    pattern = given.get("MX_K8S_SERVICE_PATTERN") or "mx-sources"
    service = pattern if given.get("MX_METADATA_BACKEND") == "k8s-service" else None
    return PeerDefaults(port, metadata_port, given.get("MX_P2P_METADATA") == "0", service)
