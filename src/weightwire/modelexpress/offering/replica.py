"""A holding as a stock inference source."""

import threading
import time
import uuid

import grpc
import numpy as np

from weightwire.addresses import Address
from weightwire.errors import InvalidInput, first_few
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory
from weightwire.modelexpress.offering import front
from weightwire.modelexpress.offering.base import Offering, Ports
from weightwire.modelexpress.offering.memory import accelerator_of
from weightwire.modelexpress.protocol import p2p_pb2 as pb
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.protocol.identity import source_id
from weightwire.modelexpress.protocol.tables import dtype_text
from weightwire.protocol.routes import Status
from weightwire.transfer.node import Node
from weightwire.transfer.serving.offer import Offer

MAX_LEASES = 10_000

_POLL_SECONDS = 0.05
_UNLEASED = ""  # No request can name it.


class ReplicaOffering(Offering):
    def __init__(
        self,
        node: Node,
        offer: Offer,
        identity: pb.SourceIdentity,
        rank: int,
        expected: Manifest,
        *,
        central: bool,
        listed: bool,
    ) -> None:
        """With `central` the server has its tensors' list. Unless `listed`, there is no server."""
        super().__init__(node, offer)
        self.source_id = source_id(identity)
        self._identity, self._rank, self._central = identity, rank, central
        self._expected = expected
        self._link = node.link_to(services.P2P) if listed else None
        self._lease_seconds = 2 * max(120, node.settings.timeout) + 30  # As stock readers expect.
        self._leases: dict[str, float] = {}
        self._changed = threading.Condition()

    @property
    def readers(self) -> int:
        with self._changed:
            now = time.monotonic()
            self._leases = {lease: end for lease, end in self._leases.items() if end > now}
            return len(self._leases)

    def wait_for_readers(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._changed:
            while self.readers and time.monotonic() < deadline and not self._ended.is_set():
                self._changed.wait(_POLL_SECONDS)

    def manifest(self) -> pb.GetTensorManifestResponse:
        """Its reader never says when it has finished, so it counts for a little while."""
        with self._changed:
            self._require_admitting()
            self._leases[_UNLEASED] = time.monotonic() + self._node.settings.stall_timeout
        return self._manifest

    def grant(self) -> pb.PrepareTensorReadResponse:
        with self._changed:
            self._require_admitting()
            if self.readers >= MAX_LEASES:
                raise Status(grpc.StatusCode.UNAVAILABLE, f"It has {MAX_LEASES:,} readers already")
            self._leases[lease_id := uuid.uuid4().hex] = time.monotonic() + self._lease_seconds
        return pb.PrepareTensorReadResponse(lease_id=lease_id, manifest=self._manifest)

    def end(self, lease_id: str) -> bool:
        with self._changed:
            self._changed.notify_all()
            return self._leases.pop(lease_id, 0) > time.monotonic() and not self._ended.is_set()

    def _open(self, ports: Ports) -> None:
        memory, place = self._offer.memory, self._node.listing("").place
        accelerator, tensors = accelerator_of(memory), _descriptors(memory, self._expected)
        regions = memory.placement.regions
        runs = np.column_stack((regions.address, regions.end - regions.address))
        agent = self._expose(None if self._central else ports.metadata, runs)
        worker = self._worker = pb.WorkerMetadata(
            worker_rank=self._rank, accelerator=accelerator, topology=place, agent_name=agent.name
        )
        if self._central:
            worker.nixl_metadata = agent.metadata
            worker.tensor_source.tensors.extend(tensors)
            return
        self._manifest = pb.GetTensorManifestResponse(
            tensors=tensors,
            mx_source_id=self.source_id,
            metadata_endpoint=agent.endpoint,
            agent_name=agent.name,
            worker_rank=self._rank,
            accelerator=accelerator,
            worker_id=self.worker_id,
        )
        if self._manifest.ByteSize() > services.SMALL_MESSAGE_BYTES - 1024:
            raise InvalidInput(
                f"The list of {len(tensors):,} tensors is over the 4 MiB that stock readers take "
                "from a peer: pass `central=True`"
            )
        seat = front.seated(Address(self._ip, ports.grpc), ("replica", self.source_id), self)
        self.address = self._endpoint(self._held.enter_context(seat))
        worker.metadata_endpoint, worker.worker_grpc_endpoint = agent.endpoint, self.address

    def _announce(self, patience: float | None) -> None:
        if self._link is not None:
            request = pb.PublishMetadataRequest(
                identity=self._identity, worker=self._worker, worker_id=self.worker_id
            )
            if not (reply := self._link.call("PublishMetadata", request, patience)).success:
                raise InvalidInput(f"The coordinator refused the offer: {reply.message}")
            self._report(pb.SOURCE_STATUS_READY, patience)

    def _beat(self) -> None:
        if not self._withdrawn.is_set() and not self._report(pb.SOURCE_STATUS_READY, None):
            self._announce(None)

    def _say_farewell(self) -> None:
        self._report(pb.SOURCE_STATUS_STALE, None)

    def _report(self, status: pb.SourceStatus, patience: float | None) -> bool:
        request = pb.UpdateStatusRequest(
            mx_source_id=self.source_id,
            worker_id=self.worker_id,
            worker_rank=self._rank,
            status=status,
            source_load=self._presence.load,
        )
        return self._link is None or bool(
            self._link.call("UpdateStatus", request, patience).success
        )


def _descriptors(memory: Memory, expected: Manifest) -> list[pb.TensorDescriptor]:
    """A stock reader only warns of a name that it is not given, so the list must be its own."""
    held, regions = memory.manifest, memory.placement.regions
    tensors, lacked = [], []
    for wanted in np.flatnonzero(expected.own_bytes).tolist():
        row = held.row_of.get(name := expected.names[wanted])
        kind = expected.dtype[wanted], expected.own_bytes[wanted]
        if (
            row is None
            or not regions.contiguous[row]
            or (held.dtype[row], regions.nbytes[row]) != kind
        ):
            lacked.append(repr(name))
            continue
        address, size = int(regions.address[row]), int(regions.nbytes[row])
        device, dtype = max(int(regions.device[row]), 0), dtype_text(held, row)
        tensors.append(
            pb.TensorDescriptor(name=name, addr=address, size=size, device_id=device, dtype=dtype)
        )
    if lacked:
        raise InvalidInput(
            f"Stock readers would go without {first_few(lacked)}, which this holding lacks or has "
            "in another form: publish `modelexpress.tensors(model)`"
        )
    return tensors
