"""One stock inference source, found through the server or behind a Kubernetes Service.

An identity is a name. Two workers of one identity may hold different bytes, and a worker may take
new ones and publish itself again with nothing else changed. So a pull reads one *publication* of
one worker, and shares a record only with those who read that same one. With no server, nothing
tells publications apart, and nothing is shared.
"""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import grpc

from weightwire.errors import InvalidInput, WeightwireError
from weightwire.fabric.topology import distance
from weightwire.modelexpress.protocol import p2p_pb2 as pb
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.protocol.identity import source_id
from weightwire.modelexpress.protocol.peers import Declined, StockPeer
from weightwire.modelexpress.protocol.tables import Agent, Table, table_of_descriptors
from weightwire.modelexpress.reading.leases import ReadLease
from weightwire.modelexpress.reading.records import fingerprint, outside_record
from weightwire.modelexpress.reading.source import StockSource
from weightwire.protocol.names import checked_name
from weightwire.transfer.node import Node
from weightwire.transfer.origins.outside import Outside, Part
from weightwire.transport.channel import LinkError
from weightwire.transport.nixl_exchange import fetch_metadata
from weightwire.transport.nixl_library import agent_name_in

log = logging.getLogger(__name__)

MODEL_PREFIX = "modelexpress:"  # Post-processed tensors must not pass for a version of the model.


class Candidate(NamedTuple):
    worker_id: str  # Empty behind a Service, until one of its pods has answered.
    service: str = ""

    def __str__(self) -> str:
        return self.service or self.worker_id


class Met(NamedTuple):
    worker_id: str
    publication: str
    address: str
    accelerator: str
    agent: Agent
    table: Table
    vouch: Callable[[], None]
    confirm: Callable[[], None]


def candidates(
    node: Node, identity: pb.SourceIdentity, rank: int, patience: float
) -> list[Candidate]:
    """The nearest first, and then in an order that all readers share, so that they can relay."""
    request = pb.ListSourcesRequest(
        identity=identity, status_filter=pb.SOURCE_STATUS_READY, worker_rank_filter=rank
    )
    refs = node.link_to(services.P2P).call("ListSources", request, patience).instances
    place, levels = node.listing("").place, node.settings.topology_levels
    ranked = [(distance(place, ref.topology, levels, False), ref.worker_id) for ref in refs]
    return [Candidate(worker_id) for _, worker_id in sorted(ranked)]


@contextmanager
def meeting(
    node: Node, identity: pb.SourceIdentity, rank: int, candidate: Candidate, patience: float
) -> Iterator[Met]:
    """Keeps it leased, where it gives leases. Raises `LinkError`."""
    source, endpoint = source_id(identity), candidate.service
    request = pb.GetMetadataRequest(mx_source_id=source, worker_id=candidate.worker_id)
    listed = pb.GetMetadataResponse() if endpoint else _listed(node, request, patience)
    said: pb.GetTensorManifestResponse | pb.WorkerMetadata
    with ExitStack() as held:
        if endpoint := endpoint or listed.worker.worker_grpc_endpoint:
            peer = StockPeer(endpoint, services.WORKER, node.settings.dial_timeout)
            said, vouch, confirm = _ask(held, held.enter_context(peer), source, candidate.worker_id)
            if listed.found and _listed(node, request, patience).publication != listed.publication:
                raise LinkError("it has just published itself again")
        else:
            said, vouch = listed.worker, _nothing
            confirm = partial(_still_ready, node, request, listed)
        metadata = b"" if endpoint else listed.worker.nixl_metadata
        if said.worker_rank != rank:
            raise LinkError(f"it is rank {said.worker_rank}")
        if not metadata and not said.metadata_endpoint:
            raise LinkError("it does not serve over NIXL", lasting=True)
        try:
            table = table_of_descriptors(said.tensors)
        except InvalidInput as error:
            raise LinkError(f"its manifest is refused ({error})", lasting=True) from None
        agent = Agent(said.agent_name or agent_name_in(metadata), said.metadata_endpoint, metadata)
        worker_id = candidate.worker_id or agent.name
        publication = listed.publication or uuid.uuid4().hex
        yield Met(worker_id, publication, endpoint, said.accelerator, agent, table, vouch, confirm)


class Replica(Outside):
    def __init__(self, node: Node, identity: pb.SourceIdentity, met: Met) -> None:
        self._node, self._met, self.catalog = node, met, met.table.manifest
        which = fingerprint(met.publication, self.catalog.digest)[:16]
        name = checked_name(MODEL_PREFIX + identity.model_name, f"{source_id(identity)}-{which}")
        self.record = outside_record(name, self.catalog, False, met.publication)
        self.parts = [Part(self.catalog, 2 * [(met.worker_id, self._open)])]

    def confirm(self) -> None:
        self._met.confirm()

    def _open(self, kind: str) -> StockSource:
        met, agent = self._met, self._met.agent
        if not agent.metadata:
            metadata = fetch_metadata(agent.endpoint, self._node.settings.dial_timeout)
            if agent_name_in(metadata) != agent.name:
                raise LinkError("another process has its metadata port now", lasting=True)
            agent = agent._replace(metadata=metadata)
        who = met.worker_id, met.address or agent.name
        return StockSource(self._node, who, agent, met.table, met.vouch, kind)


def _listed(node: Node, request: pb.GetMetadataRequest, patience: float) -> pb.GetMetadataResponse:
    reply: pb.GetMetadataResponse = node.link_to(services.P2P).call(
        "GetMetadata", request, patience
    )
    if reply.worker.status != pb.SOURCE_STATUS_READY:
        raise LinkError("it is no longer ready")
    return reply


def _ask(
    held: ExitStack, peer: StockPeer, source: str, worker_id: str
) -> tuple[pb.GetTensorManifestResponse, Callable[[], None], Callable[[], None]]:
    try:
        lease = held.enter_context(ReadLease(peer, source, worker_id or None))
    except Declined as error:
        if error.code != grpc.StatusCode.UNIMPLEMENTED:
            raise
    else:
        return lease.manifest, lease.vouch, lease.confirm
    # Older releases give no leases. All that can be asked is whether it still offers the same.
    request = pb.GetTensorManifestRequest(mx_source_id=source, worker_id=worker_id or None)
    manifest = peer.call("GetTensorManifest", request)

    def confirm() -> None:
        if peer.call("GetTensorManifest", request) != manifest:
            raise LinkError("it offers other tensors now")

    return manifest, _nothing, confirm


def _still_ready(node: Node, request: pb.GetMetadataRequest, was: pb.GetMetadataResponse) -> None:
    """With central metadata a source turns stale before it changes. A lost store says nothing."""
    try:
        now = node.link_to(services.P2P).call("GetMetadata", request, None)
    except WeightwireError as error:
        log.debug("No news of %r: %s", request.worker_id, error)
        return
    is_same = now.publication == was.publication
    if now.found and (now.worker.status == pb.SOURCE_STATUS_STALE or not is_same):
        raise LinkError("it has withdrawn")


def _nothing() -> None:
    pass
