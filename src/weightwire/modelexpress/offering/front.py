"""The gRPC port on which stock readers ask for manifests. All offerings on one port share it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, Protocol

import grpc

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.coordinator.rpc.threads import DaemonPool
from weightwire.errors import Conflict, InvalidInput
from weightwire.modelexpress.protocol import p2p_pb2 as p2p
from weightwire.modelexpress.protocol import refit_pb2 as refit
from weightwire.modelexpress.protocol import services
from weightwire.protocol.routes import Status, routes

MAX_CALLS = 1024

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or two ranks would share a port, and answer for each other.
    ("grpc.max_receive_message_length", services.SMALL_MESSAGE_BYTES),
)
_lock = threading.Lock()
_fronts: dict[tuple[int, Address], "Front"] = {}


class ReplicaDesk(Protocol):
    worker_id: str

    def manifest(self) -> p2p.GetTensorManifestResponse: ...

    def grant(self) -> p2p.PrepareTensorReadResponse: ...

    def end(self, lease_id: str) -> bool: ...


class SlotDesk(Protocol):
    def manifest(self) -> refit.GetWeightVersionShardManifestResponse: ...


class Front:
    def __init__(self, address: Address) -> None:
        self.desks: dict[tuple[str, ...], Any] = {}
        try:
            addresses.listen_on(*address).close()  # gRPC would not say why it failed.
            self._pool = DaemonPool()
            self._server = grpc.server(
                self._pool, options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS
            )
            self.port = self._server.add_insecure_port(str(address))
        except (OSError, RuntimeError) as error:
            cause = addresses.explain(error) if isinstance(error, OSError) else "it is in use"
            raise InvalidInput(
                f"Cannot listen on {address} ({cause}): pass another `port`"
            ) from None
        self._server.add_generic_rpc_handlers(
            [routes(services.WORKER, self), routes(services.REFIT_WORKER, self)]
        )
        self._server.start()

    def close(self) -> None:
        self._server.stop(grace=1).wait()  # The release of the last lease may not be answered yet.
        self._pool.shutdown()

    def get_tensor_manifest(
        self, request: p2p.GetTensorManifestRequest
    ) -> p2p.GetTensorManifestResponse:
        return self._replica(request.mx_source_id, request.worker_id).manifest()

    def prepare_tensor_read(
        self, request: p2p.PrepareTensorReadRequest
    ) -> p2p.PrepareTensorReadResponse:
        return self._replica(request.mx_source_id, request.worker_id).grant()

    def release_tensor_read(
        self, request: p2p.ReleaseTensorReadRequest
    ) -> p2p.ReleaseTensorReadResponse:
        if not request.lease_id:
            raise InvalidInput("The request needs a `lease_id`")
        if not self._replica(request.mx_source_id, request.worker_id).end(request.lease_id):
            raise Status(grpc.StatusCode.NOT_FOUND, "There is no such lease, or it has expired")
        return p2p.ReleaseTensorReadResponse()

    def get_weight_version_shard_manifest(
        self, request: refit.GetWeightVersionShardManifestRequest
    ) -> refit.GetWeightVersionShardManifestResponse:
        desk: SlotDesk | None = self.desks.get(("slot", request.version_id, request.source_slot_id))
        if desk is None:
            raise Status(grpc.StatusCode.NOT_FOUND, "This worker does not fill that slot")
        return desk.manifest()

    def _no_artifacts(self, request: object) -> NoReturn:
        raise Status(grpc.StatusCode.NOT_FOUND, "This worker offers weights, and no artifacts")

    get_artifact_manifest_header = get_artifact_manifest_chunks = _no_artifacts
    prepare_artifact_chunk = release_artifact_chunk = _no_artifacts

    def _replica(self, source_id: str, worker_id: str) -> ReplicaDesk:
        if not source_id:
            raise InvalidInput("The request needs an `mx_source_id`")
        desk: ReplicaDesk | None = self.desks.get(("replica", source_id))
        if desk is None or worker_id not in ("", desk.worker_id):
            raise Status(grpc.StatusCode.FAILED_PRECONDITION, "This is another source or worker")
        return desk


@contextmanager
def seated(address: Address, key: tuple[str, ...], desk: ReplicaDesk | SlotDesk) -> Iterator[int]:
    """Gives the port. A replica's key is ("replica", id), and a slot's ("slot", uid, slot)."""
    with _lock:
        # A forked child inherits none of gRPC's threads. Any free port is one that lacks this key.
        place = os.getpid(), address
        front = _fronts.get(place)
        if front is not None and key in front.desks and address.port:
            raise Conflict(f"{address} already offers that: release it first, or change `port`")
        if front is None or key in front.desks:
            front = Front(address)
            _fronts.setdefault(place, front)
        front.desks[key] = desk
    try:
        yield front.port
    finally:
        with _lock:
            del front.desks[key]
            if not front.desks:
                if _fronts.get(place) is front:
                    del _fronts[place]
                front.close()
