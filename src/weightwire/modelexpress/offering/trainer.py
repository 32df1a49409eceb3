"""A holding in one slot of a stock version.

Its readers' leases are with the coordinator, which tells of them only by keeping a shard.
"""

import hashlib
import logging
import math
import random
import time
from collections.abc import Sequence
from contextlib import suppress

import grpc
import numpy as np

from weightwire.addresses import Address
from weightwire.errors import Conflict, InvalidInput, NotFound, WeightwireError, first_few
from weightwire.modelexpress.offering import front
from weightwire.modelexpress.offering.base import Offering, Ports
from weightwire.modelexpress.offering.memory import accelerator_of, shard_digests
from weightwire.modelexpress.protocol import refit_pb2 as pb
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.protocol.peers import StockPeer
from weightwire.modelexpress.protocol.tables import Table, write_shard_table
from weightwire.protocol.routes import Status
from weightwire.transfer.node import Node
from weightwire.transfer.serving.offer import Offer
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_FIRST_POLL_SECONDS = 0.02
_POLLS_PER_SECOND = 100  # Of all a version's ranks together, or leases would queue behind them.


def slot_of(rank: int) -> str:
    return f"publisher:global-rank:{rank}"


class TrainerOffering(Offering):
    def __init__(
        self, node: Node, offer: Offer, uid: str, slot: str, slots: Sequence[str], digests: bool
    ) -> None:
        """With `slots`, it creates the version unless another rank has."""
        super().__init__(node, offer)
        self.uid, self.slot, self._slots, self._digests = uid, slot, slots, digests
        self._link, self._model = node.link_to(services.REFIT), offer.record.name.model
        self._created_at: int | None = None  # Of the version whose slot it has filled.
        self._is_deleted = self._has_left = self._is_probing = self._knows_every_lease = False
        self._longest_pause = 0.0

    @property
    def readers(self) -> int:
        """One, for as long as any may have a lease."""
        return int(self._is_deleted and not self._try_to_leave())

    def wait_for_readers(self, timeout: float) -> None:
        deadline, pause = time.monotonic() + timeout, _FIRST_POLL_SECONDS
        while self.readers and (left := deadline - time.monotonic()) > 0:
            if self._ended.wait(min(pause * random.uniform(0.5, 1), left)):
                return
            pause = min(1.5 * pause, self._longest_pause)

    def manifest(self) -> pb.GetWeightVersionShardManifestResponse:
        # Whoever has a lease on a deleted version is waited for, and may yet come for this.
        if self._has_left or self._is_spoiled():
            raise Status(grpc.StatusCode.NOT_FOUND, "This worker no longer fills that slot")
        if self._is_probing:  # Or two that leave together would each count on the other.
            raise Status(grpc.StatusCode.UNAVAILABLE, "This worker is about to leave")
        return self._manifest

    def _open(self, ports: Ports) -> None:
        memory = self._offer.memory
        held, regions = memory.manifest, memory.placement.regions
        accelerator_of(memory)
        if len(strided := np.flatnonzero(~regions.contiguous)):
            names = first_few([repr(held.names[row]) for row in strided])
            raise InvalidInput(
                f"Stock readers take only contiguous shards, unlike {names}: publish with "
                "`copy=True`"
            )
        agent = self._expose(ports.metadata, np.column_stack((regions.address, regions.nbytes)))
        digests = shard_digests(self._offer, self._node.pool) if self._digests else [""] * len(held)
        table = Table(held, regions.address, np.maximum(regions.device, 0), digests)
        text = write_shard_table(agent, table)
        self._manifest = pb.GetWeightVersionShardManifestResponse(
            manifest=text, manifest_digest=hashlib.sha256(text).hexdigest()
        )
        seat = front.seated(Address(self._ip, ports.grpc), ("slot", self.uid, self.slot), self)
        self.address = self._endpoint(self._held.enter_context(seat))
        self._shard = pb.WeightVersionShard(
            version_id=self.uid,
            source_slot_id=self.slot,
            worker_id=self.worker_id,
            tensor_count=len(held.row_of),
            total_bytes=int(regions.nbytes.sum()),
            manifest_digest=self._manifest.manifest_digest,
            manifest_endpoint=self.address,
        )

    def _announce(self, patience: float | None) -> None:
        self._register(patience)
        if self._slots:
            # Another run must not complete, or stand in for, what this one began.
            origin = self._offer.rank.run if self._offer.rank else self._offer.content
            creation = pb.CreateWeightVersionRequest(
                model_name=self._model,
                uid=self.uid,
                idempotency_key=hashlib.sha256(f"{self.uid}\0{origin}".encode()).hexdigest(),
                payload_format=pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR,
                expected_source_slots=self._slots,
                state=pb.WEIGHT_VERSION_STATE_STAGING,
            )
            try:
                self._link.call("CreateWeightVersion", creation, patience)
            except Conflict:
                raise Conflict(
                    f"Another run has made a version {self.uid!r}: offer under a new uid"
                ) from None
        try:
            version = self._version(patience)
        except NotFound as error:
            raise NotFound(f"{error}: create it first, or pass `create=True`") from None
        if version.payload_format != pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR:
            raise InvalidInput(f"Version {self.uid!r} is not FULL_TENSOR: offer under one that is")
        if version.model_name != self._model:
            raise Conflict(
                f"Version {self.uid!r} is of {version.model_name!r}: publish under that name"
            )
        request = pb.CreateWeightVersionShardRequest(shard=self._shard)
        filled = self._link.call("CreateWeightVersionShard", request, patience)
        self._knows_every_lease = self._created_at is None  # Else a lost store had some.
        self._created_at = filled.version.created_at_unix_ms
        self._longest_pause = max(len(version.expected_source_slots) / _POLLS_PER_SECOND, 0.1)

    def _beat(self) -> None:
        self._register(None)
        if self._withdrawn.is_set() or self._is_deleted:
            return
        try:
            version = self._version(None)
        except NotFound:
            version = pb.WeightVersion()
        self._is_deleted = version.state == pb.WEIGHT_VERSION_STATE_RELEASING
        # A coordinator that lost its store gets the version back, but only from whoever made it.
        if version.created_at_unix_ms != self._created_at and self._slots:
            self._announce(None)

    def _say_farewell(self) -> None:
        try:
            self._is_deleted = self._created_at is not None and self._delete_version()
        finally:
            self._has_left = not self._is_deleted
            self._is_probing = False

    def _delete_version(self) -> bool:
        """Unless it can be read without us. That stops new leases, so that we can wait for all."""
        if (version := self._version(None)).created_at_unix_ms != self._created_at:
            return False
        if version.state != pb.WEIGHT_VERSION_STATE_RELEASING:
            listing = pb.ListWeightVersionShardsRequest(version_id=self.uid)
            shards = self._link.call("ListWeightVersionShards", listing, None).shards
            if self._has_stand_in(shards):
                return False
            deletion = pb.DeleteWeightVersionRequest(uid=self.uid)
            self._link.call("DeleteWeightVersion", deletion, None)
        return True

    def _has_stand_in(self, shards: Sequence[pb.WeightVersionShard]) -> bool:
        """The shards of workers that have left or died stay listed, so each is asked."""
        request = pb.GetWeightVersionShardManifestRequest(
            version_id=self.uid, source_slot_id=self.slot
        )
        others = [s for s in shards if s.source_slot_id == self.slot and s != self._shard]
        self._is_probing, seconds = bool(others), self._node.settings.dial_timeout
        for shard in others:
            with (
                suppress(LinkError),
                StockPeer(shard.manifest_endpoint, services.REFIT_WORKER, seconds) as peer,
            ):
                peer.call("GetWeightVersionShardManifest", request)
                return True
        return False

    def _try_to_leave(self) -> bool:
        if self._has_left or not self._withdrawn.is_set():
            return self._has_left
        request = pb.DeleteWeightVersionShardRequest(
            version_id=self.uid, source_slot_id=self.slot, worker_id=self.worker_id
        )
        try:
            self._link.call("DeleteWeightVersionShard", request, None)
            self._has_left, self._is_drained = True, self._knows_every_lease
        except NotFound:
            self._has_left = True
        except WeightwireError as error:
            log.debug("Still holding %r: %s", self.uid, error)
        return self._has_left

    def _register(self, patience: float | None) -> None:
        worker = pb.WorkerRegistration(
            worker_id=self.worker_id, role=pb.WORKER_ROLE_TRAINER, model_name=self._model
        )
        seconds = math.ceil(self._node.settings.stale_after)
        request = pb.RegisterWorkerRequest(worker=worker, ttl_seconds=seconds)
        self._link.call("RegisterWorker", request, patience)

    def _version(self, patience: float | None) -> pb.WeightVersion:
        request = pb.GetWeightVersionRequest(uid=self.uid)
        version: pb.WeightVersion = self._link.call("GetWeightVersion", request, patience).version
        return version
