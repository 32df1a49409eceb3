"""`P2pService`: the directory of stock sources.

- A request that cannot be met is an OK reply that says so, since only that makes a stock source
  publish itself again. A store that fails is an error, and never an empty list.
- There is no reaper to race with a heartbeat. Whoever reads a listing sees from its age whether it
  is stale, and the store lets it expire.
- A listing names its body, which is written before it and deleted after it.
- A heartbeat that changes no status leaves the listing as it is. Its time and load are a loose key.
"""

import math
import re
import uuid
from collections.abc import Iterator, Sequence

from weightwire.coordinator.stores.base import ABSENT, Entry, Store
from weightwire.errors import InvalidInput
from weightwire.modelexpress.protocol import p2p_pb2 as pb
from weightwire.modelexpress.protocol.identity import source_id
from weightwire.modelexpress.protocol.records_pb2 import Listing
from weightwire.modelexpress.server.keeping import key, now_ms
from weightwire.protocol.names import check_text

MAX_LISTING_BYTES = 64 << 10

_MAX_SHOWN_IDENTITY_BYTES = 2 << 10


class Sources:
    def __init__(self, store: Store, stale_after: float, forget_after: float) -> None:
        self._store = store
        self._stale_ms, self._forget_ms = round(1000 * stale_after), round(1000 * forget_after)
        # Twice a listing's life, so that few heartbeats have to touch the body.
        self._body_ms = 2 * (self._stale_ms + self._forget_ms)

    def publish_metadata(self, request: pb.PublishMetadataRequest) -> pb.PublishMetadataResponse:
        try:
            listing = _listing_of(request)
        except InvalidInput as error:
            return pb.PublishMetadataResponse(message=str(error))
        ref, now = listing.ref, now_ms()
        listing.heard_at, listing.body_expires_at = now, now + self._body_ms
        body = pb.PublishMetadataRequest(identity=request.identity, worker=request.worker)
        if body.worker.HasField("tensor_source"):
            body.worker.ClearField("tensors")
        self._store.swap(_body_key(listing), None, body.SerializeToString(), self._body_ms / 1000)
        self._index(listing)
        place = _listing_key(ref.mx_source_id, ref.worker_id, ref.worker_rank)
        while not self._write(place, earlier := self._store.get(place), listing):
            pass
        if earlier is not None:
            self._store.swap(_body_key(replaced := Listing.FromString(earlier.value)), None, None)
            self._store.loose.swap(_beat_key(replaced), None, None)
        return pb.PublishMetadataResponse(
            success=True, mx_source_id=ref.mx_source_id, worker_id=ref.worker_id
        )

    def update_status(self, request: pb.UpdateStatusRequest) -> pb.UpdateStatusResponse:
        if request.status not in pb.SourceStatus.values():
            return pb.UpdateStatusResponse(message=f"There is no status {request.status}")
        place = _listing_key(request.mx_source_id, request.worker_id, request.worker_rank)
        while (entry := self._store.get(place)) is not None:
            listing, now = Listing.FromString(entry.value), now_ms()
            is_news = request.status != listing.status or request.status == pb.SOURCE_STATUS_STALE
            listing.status, beat = request.status, Listing(heard_at=now)
            if request.HasField("source_load") and math.isfinite(request.source_load):
                beat.ref.source_load = request.source_load
            _apply(beat, listing)
            if listing.body_expires_at - now < self._body_ms // 2:
                if not self._store.renew(_body_key(listing), self._body_ms / 1000):
                    break
                listing.body_expires_at, is_news = now + self._body_ms, True
                self._index(listing)
            life = self._life(listing)
            if self._write(place, entry, listing) if is_news else self._store.renew(place, life):
                self._store.loose.swap(_beat_key(listing), None, beat.SerializeToString(), life)
                return pb.UpdateStatusResponse(success=True)
        return pb.UpdateStatusResponse(
            message=f"Source {request.mx_source_id[:80]!r} has no worker "
            f"{request.worker_id[:80]!r} of rank {request.worker_rank}: publish it"
        )

    def list_sources(self, request: pb.ListSourcesRequest) -> pb.ListSourcesResponse:
        if request.identity.model_name:
            scopes = [key("sources", source_id(request.identity))]
        elif request.HasField("model_name_filter"):
            index = self._store.list(key("source-ids", request.model_name_filter))
            scopes = [key("sources", entry.value.decode()) for entry in index]
        else:
            scopes = [key("sources")]
        workers: dict[tuple[str, str], pb.SourceInstanceRef] = {}
        for listing in self._listings(scopes):
            if _passes(listing, request):
                workers.setdefault((listing.ref.mx_source_id, listing.ref.worker_id), listing.ref)
        refs = sorted(workers.values(), key=lambda ref: -ref.updated_at)
        return pb.ListSourcesResponse(instances=refs[: request.limit or None])

    def get_metadata(self, request: pb.GetMetadataRequest) -> pb.GetMetadataResponse:
        reply = pb.GetMetadataResponse(
            mx_source_id=request.mx_source_id, worker_id=request.worker_id
        )
        scope, missed = key("sources", request.mx_source_id, request.worker_id), None
        while (listing := next(self._listings([scope]), None)) and listing.body != missed:
            if (entry := self._store.get(_body_key(listing))) is None:
                missed = listing.body  # It may have been published again just now.
                continue
            body = pb.PublishMetadataRequest.FromString(entry.value)
            reply.found, reply.publication = True, listing.body
            reply.identity.CopyFrom(body.identity)
            reply.worker.CopyFrom(body.worker)
            reply.worker.status, reply.worker.updated_at = listing.status, listing.ref.updated_at
            _list_tensors_twice(reply.worker)
            break
        return reply

    def model_of(self, source: str, worker_id: str) -> str | None:
        listing = next(self._listings([key("sources", source, worker_id)]), None)
        return None if listing is None else listing.ref.model_name

    def all(self) -> list[Listing]:
        return list(self._listings([key("sources")]))

    def _listings(self, scopes: Sequence[str]) -> Iterator[Listing]:
        """As they stand now, and each worker's lowest rank first."""
        now = now_ms()
        for scope in scopes:
            for entry in self._store.list(scope):
                listing = Listing.FromString(entry.value)
                found = self._store.loose.get(_beat_key(listing))
                if found and (beat := Listing.FromString(found.value)).heard_at >= listing.heard_at:
                    _apply(beat, listing)
                since = self._stale_from(listing)
                if since < now and listing.status != pb.SOURCE_STATUS_STALE:
                    listing.status, listing.ref.updated_at = pb.SOURCE_STATUS_STALE, since
                yield listing

    def _stale_from(self, listing: Listing) -> int:
        """A worker's own clock can make it older than ours says, but never younger."""
        if listing.status == pb.SOURCE_STATUS_STALE:
            return listing.heard_at
        said = listing.ref.updated_at
        return (said if 0 < said < listing.heard_at else listing.heard_at) + self._stale_ms

    def _life(self, listing: Listing) -> float:
        return (max(self._stale_from(listing) - listing.heard_at, 0) + self._forget_ms) / 1000

    def _write(self, place: str, over: Entry | None, listing: Listing) -> bool:
        revision = over.revision if over else ABSENT
        return self._store.swap(place, revision, listing.SerializeToString(), self._life(listing))

    def _index(self, listing: Listing) -> None:
        model, source = listing.ref.model_name, listing.ref.mx_source_id
        place = key("source-ids", model, source)
        self._store.swap(place, None, source.encode(), self._body_ms / 1000)


def _listing_key(source: str, worker_id: str, rank: int) -> str:
    return key("sources", source, worker_id, f"{rank:010}")


def _body_key(listing: Listing) -> str:
    return key("bodies", listing.body)


def _beat_key(listing: Listing) -> str:
    return key("beats", listing.body)


def _apply(beat: Listing, listing: Listing) -> None:
    listing.ref.ClearField("source_load")
    listing.ref.MergeFrom(beat.ref)
    listing.heard_at = listing.ref.updated_at = beat.heard_at


def _listing_of(request: pb.PublishMetadataRequest) -> Listing:
    identity, worker, extras = request.identity, request.worker, request.identity.extra_parameters
    check_text("identity's model_name", identity.model_name)
    check_text("worker_id", request.worker_id)
    if not request.HasField("worker"):
        raise InvalidInput("The request has no `worker`")
    step = extras.get("training_step", extras.get("version", ""))
    ref = pb.SourceInstanceRef(
        mx_source_id=source_id(identity),
        worker_id=request.worker_id,
        model_name=identity.model_name,
        worker_rank=worker.worker_rank,
        accelerator=worker.accelerator,
        updated_at=worker.updated_at,
        training_step=int(step)
        if re.fullmatch("[0-9]{1,20}", step) and int(step) < 2**64
        else None,
        layout_signature=extras.get("layout_signature") or None,
        topology=worker.topology,
    )
    listing = Listing(ref=ref, body=uuid.uuid4().hex, endpoint=worker.worker_grpc_endpoint)
    listing.status, listing.source_type = worker.status, identity.mx_source_type
    if identity.ByteSize() <= _MAX_SHOWN_IDENTITY_BYTES:
        listing.identity.CopyFrom(identity)
    if listing.ByteSize() > MAX_LISTING_BYTES:
        raise InvalidInput(f"Its names and topology are over {MAX_LISTING_BYTES:,} bytes in all")
    return listing


def _passes(listing: Listing, request: pb.ListSourcesRequest) -> bool:
    ref, asks = listing.ref, request.HasField
    is_ready = listing.status == pb.SOURCE_STATUS_READY
    if asks("status_filter") and (
        listing.status != request.status_filter or (is_ready and ref.updated_at <= 0)
    ):
        return False
    if asks("min_training_step") and (
        not ref.HasField("training_step") or ref.training_step < request.min_training_step
    ):
        return False
    return (
        (not asks("model_name_filter") or ref.model_name == request.model_name_filter)
        and (not asks("worker_rank_filter") or ref.worker_rank == request.worker_rank_filter)
        and (not asks("min_updated_at") or ref.updated_at >= request.min_updated_at)
    )


def _list_tensors_twice(worker: pb.WorkerMetadata) -> None:
    """Older clients read `tensors`, and newer ones `tensor_source`."""
    if worker.HasField("artifact_source"):
        worker.ClearField("tensors")
    elif worker.HasField("tensor_source"):
        worker.tensors.extend(worker.tensor_source.tensors)
    else:
        worker.tensor_source.CopyFrom(pb.TensorSourceMetadata(tensors=worker.tensors))
