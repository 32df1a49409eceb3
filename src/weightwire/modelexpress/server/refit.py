"""`RefitService`: the rules of stock workers, versions, shards and leases.

Stock clients act on the status of a failure, so each call makes its checks in a fixed order.
"""

import hashlib
import secrets
from functools import partial

from grpc import StatusCode

from weightwire.coordinator.stores.base import ABSENT, Store
from weightwire.errors import InvalidInput
from weightwire.modelexpress.protocol import refit_pb2 as pb
from weightwire.modelexpress.protocol.records_pb2 import VersionRecord
from weightwire.modelexpress.protocol.refit_pb2 import WEIGHT_VERSION_STATE_READY as READY
from weightwire.modelexpress.protocol.refit_pb2 import WEIGHT_VERSION_STATE_RELEASING as RELEASING
from weightwire.modelexpress.protocol.refit_pb2 import WEIGHT_VERSION_STATE_STAGING as STAGING
from weightwire.modelexpress.server.keeping import key, now_ms
from weightwire.modelexpress.server.refit_checks import check_creation, require
from weightwire.modelexpress.server.versions import Versions
from weightwire.protocol.routes import Status

_not_found = partial(Status, StatusCode.NOT_FOUND)
_not_now = partial(Status, StatusCode.FAILED_PRECONDITION)
_taken = partial(Status, StatusCode.ALREADY_EXISTS)


class Refit:
    def __init__(self, store: Store, versions: Versions) -> None:
        self._store, self._versions = store, versions

    def register_worker(self, request: pb.RegisterWorkerRequest) -> pb.RegisterWorkerResponse:
        require(worker := request.worker, "worker_id", "role", "model_name")
        require(request, "ttl_seconds")
        worker.ClearField("expires_at_unix_ms")  # So that registering again is only a renewal.
        place, value = key("workers", worker.worker_id), worker.SerializeToString()
        while True:
            if (entry := self._store.get(place)) is not None:
                live = pb.WorkerRegistration.FromString(entry.value)
                if (live.role, live.model_name) != (worker.role, worker.model_name):
                    raise _taken(f"Worker {worker.worker_id!r} has another role or model")
            worker.expires_at_unix_ms = now_ms() + 1000 * request.ttl_seconds
            if entry is not None and entry.value == value:
                is_done = self._store.renew(place, request.ttl_seconds)
            else:
                revision = entry.revision if entry else ABSENT
                is_done = self._store.swap(place, revision, value, request.ttl_seconds)
            if is_done:
                return pb.RegisterWorkerResponse(worker=worker)

    def create_weight_version(
        self, request: pb.CreateWeightVersionRequest
    ) -> pb.CreateWeightVersionResponse:
        check_creation(request)
        if base_id := request.base_version_id:
            base = _found(base_id, self._versions.get(base_id)).version
            if base.state != READY or base.model_name != request.model_name:
                raise _not_now(f"The base {base_id!r} is not a READY version of this model")
        proposed = VersionRecord(initial_state=request.state, version=_version_asked_for(request))
        while True:
            proposed.version.uid = request.uid or secrets.token_hex(4)
            if (record := self._versions.create(proposed)) is not None:
                break
            if request.uid:
                raise _taken(f"There is already a version {request.uid!r}: choose another uid")
        if _terms(record) != _terms(proposed) or request.uid not in ("", record.version.uid):
            raise _taken(f"The key {request.idempotency_key!r} was used for another request")
        return pb.CreateWeightVersionResponse(version=record.version)

    def get_weight_version(
        self, request: pb.GetWeightVersionRequest
    ) -> pb.GetWeightVersionResponse:
        require(request, "uid")
        record = _found(request.uid, self._versions.get(request.uid))
        return pb.GetWeightVersionResponse(version=record.version)

    def update_weight_version_state(
        self, request: pb.UpdateWeightVersionStateRequest
    ) -> pb.UpdateWeightVersionStateResponse:
        require(request, "uid", "state")
        return pb.UpdateWeightVersionStateResponse(version=self._move(request.uid, request.state))

    def delete_weight_version(
        self, request: pb.DeleteWeightVersionRequest
    ) -> pb.DeleteWeightVersionResponse:
        require(request, "uid")
        return pb.DeleteWeightVersionResponse(version=self._move(request.uid, RELEASING))

    def create_weight_version_shard(
        self, request: pb.CreateWeightVersionShardRequest
    ) -> pb.CreateWeightVersionShardResponse:
        require(shard := request.shard, "version_id", "source_slot_id", "worker_id")
        require(shard, "manifest_digest", "manifest_endpoint")

        def fill(record: VersionRecord | None) -> pb.WeightVersion:
            record = _found(shard.version_id, record)
            version = record.version
            self._live(shard.worker_id, version.model_name)
            if version.state == RELEASING:
                raise _not_now(f"Version {version.uid!r} is being released")
            if shard.source_slot_id not in version.expected_source_slots:
                raise InvalidInput(f"Version {version.uid!r} has no slot {shard.source_slot_id!r}")
            if (earlier := _shard_in(record, shard.source_slot_id, shard.worker_id)) is None:
                record.shards.append(shard)
            elif earlier != shard:
                raise _taken(f"Worker {shard.worker_id!r} has filled that slot with another shard")
            if len({s.source_slot_id for s in record.shards}) == len(version.expected_source_slots):
                version.state = READY
            return version

        version = self._versions.change(shard.version_id, fill)
        return pb.CreateWeightVersionShardResponse(shard=shard, version=version)

    def list_weight_version_shards(
        self, request: pb.ListWeightVersionShardsRequest
    ) -> pb.ListWeightVersionShardsResponse:
        require(request, "version_id")
        shards = _found(request.version_id, self._versions.get(request.version_id)).shards
        in_order = sorted(shards, key=lambda shard: (shard.source_slot_id, shard.worker_id))
        return pb.ListWeightVersionShardsResponse(shards=in_order)

    def delete_weight_version_shard(
        self, request: pb.DeleteWeightVersionShardRequest
    ) -> pb.DeleteWeightVersionShardResponse:
        require(request, "version_id", "source_slot_id", "worker_id")
        uid, slot, worker_id = request.version_id, request.source_slot_id, request.worker_id

        def vacate(record: VersionRecord | None) -> None:
            if record is None or (shard := _shard_in(record, slot, worker_id)) is None:
                raise _not_found(f"Version {uid!r} has no shard of {worker_id!r} in {slot!r}")
            if record.version.state != RELEASING:
                raise _not_now(f"Version {uid!r} is still in use: delete it first")
            self._live(worker_id, None)
            if record.leases:
                raise _not_now(f"Version {uid!r} is still leased by {record.leases[0].worker_id!r}")
            record.shards.remove(shard)

        self._versions.change(uid, vacate)
        return pb.DeleteWeightVersionShardResponse(deleted=True)

    def register_version_lease(
        self, request: pb.RegisterVersionLeaseRequest
    ) -> pb.RegisterVersionLeaseResponse:
        require(request, "version_id", "worker_id", "ttl_seconds")
        uid, worker_id = request.version_id, request.worker_id
        lease_id = hashlib.sha256(f"{uid}\0{worker_id}".encode()).hexdigest()[:8]

        def grant(record: VersionRecord | None) -> pb.VersionLease:
            record = _found(uid, record)
            if self._live(worker_id, record.version.model_name).role != pb.WORKER_ROLE_GENERATOR:
                raise _not_now(f"Worker {worker_id!r} is not a GENERATOR")
            lease = _lease_in(record, lease_id)
            if lease is not None and lease.worker_id != worker_id:
                raise _taken(f"Another worker's lease has the id {lease_id}: change the worker_id")
            if lease is None and record.version.state != READY:
                raise _not_now(f"Version {uid!r} is not READY, so it takes no new lease")
            if lease is None:
                lease = record.leases.add(lease_id=lease_id, version_id=uid, worker_id=worker_id)
            lease.expires_at_unix_ms = now_ms() + 1000 * request.ttl_seconds
            return lease

        return pb.RegisterVersionLeaseResponse(lease=self._versions.change(uid, grant))

    def delete_version_lease(
        self, request: pb.DeleteVersionLeaseRequest
    ) -> pb.DeleteVersionLeaseResponse:
        require(request, "version_id", "lease_id", "worker_id")

        def end(record: VersionRecord | None) -> bool:
            if record is None or (lease := _lease_in(record, request.lease_id)) is None:
                return False
            if lease.worker_id != request.worker_id:
                raise _not_now(f"The lease {request.lease_id!r} is another worker's")
            record.leases.remove(lease)
            return True

        return pb.DeleteVersionLeaseResponse(deleted=self._versions.change(request.version_id, end))

    def _move(self, uid: str, state: pb.WeightVersionState) -> pb.WeightVersion:
        def move(record: VersionRecord | None) -> pb.WeightVersion:
            version = _found(uid, record).version
            is_stored = version.state == STAGING and version.HasField("object_storage")
            if state not in (version.state, RELEASING) and not is_stored:
                now, then = map(pb.WeightVersionState.Name, (version.state, state))
                raise _not_now(f"Version {uid!r} cannot go from {now} to {then}")
            version.state = state
            return version

        return self._versions.change(uid, move)

    def _live(self, worker_id: str, model: str | None) -> pb.WorkerRegistration:
        if (entry := self._store.get(key("workers", worker_id))) is None:
            raise _not_now(f"Worker {worker_id!r} is not registered, or has expired: register it")
        worker = pb.WorkerRegistration.FromString(entry.value)
        if model not in (None, worker.model_name):
            raise _not_now(f"Worker {worker_id!r} is registered for another model")
        return worker


def _found(uid: str, record: VersionRecord | None) -> VersionRecord:
    if record is None:
        raise _not_found(f"There is no version {uid!r}")
    return record


def _shard_in(record: VersionRecord, slot: str, worker_id: str) -> pb.WeightVersionShard | None:
    found = (s for s in record.shards if s.source_slot_id == slot and s.worker_id == worker_id)
    return next(found, None)


def _lease_in(record: VersionRecord, lease_id: str) -> pb.VersionLease | None:
    return next((lease for lease in record.leases if lease.lease_id == lease_id), None)


def _version_asked_for(request: pb.CreateWeightVersionRequest) -> pb.WeightVersion:
    return pb.WeightVersion(
        model_name=request.model_name,
        idempotency_key=request.idempotency_key,
        payload_format=request.payload_format,
        base_version_id=request.base_version_id or None,
        expected_source_slots=request.expected_source_slots,
        state=request.state,
        created_at_unix_ms=now_ms(),
        object_storage=request.object_storage if request.HasField("object_storage") else None,
    )


def _terms(record: VersionRecord) -> tuple[object, ...]:
    """What a repeated request must repeat."""
    version = record.version
    where = list(version.expected_source_slots), version.object_storage
    return record.initial_state, version.payload_format, version.base_version_id, where
