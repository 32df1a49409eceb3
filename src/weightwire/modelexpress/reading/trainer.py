"""A stock trainer's version: its lease, and the manifest of each slot."""

import hashlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

from weightwire.errors import Conflict, InvalidInput, NotFound, Unavailable, detached, first_few
from weightwire.fabric.machine import network_id
from weightwire.layout.survey import survey_of
from weightwire.modelexpress.protocol import refit_pb2 as pb
from weightwire.modelexpress.protocol import services
from weightwire.modelexpress.protocol.peers import StockPeer
from weightwire.modelexpress.protocol.tables import Agent, Table, parse_shard_table
from weightwire.modelexpress.reading.leases import VersionLease
from weightwire.modelexpress.reading.records import outside_record
from weightwire.modelexpress.reading.source import StockSource
from weightwire.protocol.link import Link
from weightwire.protocol.names import checked_name
from weightwire.telemetry import printable
from weightwire.transfer.node import Node
from weightwire.transfer.origins.outside import Outside, Part
from weightwire.transfer.reading.dialer import pause_after
from weightwire.transport.channel import LinkError

_LONGEST_POLL_SECONDS = 0.25
_MAX_DIALS = 32


class _Filling(NamedTuple):
    shard: pb.WeightVersionShard
    agent: Agent
    table: Table


def is_our_own(node: Node, version: pb.WeightVersion) -> bool:
    """Whether its slots are just the ranks of our version of that name, which is better to read."""
    name = checked_name(version.model_name, version.uid)
    listed = node.directory.find(name, network_id(), "", 0, node.settings.timeout).version
    publishers = {h.id: h for h in listed.holders if h.whole or h.HasField("rank")}
    slots = len(version.expected_source_slots)
    if not publishers or slots != max(len(listed.record.shares), 1):
        return False
    shards = _shards(node.link_to(services.REFIT), version.uid, node.settings.timeout)
    filled = {s.source_slot_id: publishers.get(s.worker_id) for s in shards}
    return len({holder.rank.number for holder in filled.values() if holder}) == slots


@contextmanager
def leased(
    node: Node, version: pb.WeightVersion, timeout: float, excluded: Collection[str]
) -> Iterator[Outside]:
    """The `excluded` workers serve the destination itself."""
    link, uid, deadline = node.link_to(services.REFIT), version.uid, time.monotonic() + timeout
    try:
        lease = VersionLease(link, node.settings, version, timeout)
    except Conflict as error:
        raise Unavailable(f"{error}: pull a version that its trainer still holds") from None
    with lease:
        slots = defaultdict(list)
        for shard in _shards(link, uid, timeout):
            if shard.worker_id not in excluded:
                slots[shard.source_slot_id].append(shard)
        pool, over = ThreadPoolExecutor(_MAX_DIALS, "weightwire-dial"), threading.Event()
        try:
            first_of = partial(_first_answer, node, lease, deadline, over)
            answers = list(pool.map(first_of, [slots[s] for s in version.expected_source_slots]))
        finally:  # After Ctrl-C too, which must not wait for a dead slot.
            over.set()
            pool.shutdown(wait=False, cancel_futures=True)
        silent = [
            f"slot {slot!r}: {answer}"
            for slot, answer in zip(version.expected_source_slots, answers, strict=True)
            if isinstance(answer, str)
        ]
        if silent:
            raise Unavailable(
                f"{len(answers) - len(silent)} of the {len(answers)} slots of version {uid!r} "
                f"answered ({printable(first_few(silent, separator='; '))}): check its trainer"
            )
        yield _Version(node, version, lease, [a for a in answers if not isinstance(a, str)], slots)


class _Version(Outside):
    def __init__(
        self,
        node: Node,
        version: pb.WeightVersion,
        lease: VersionLease,
        fillings: Sequence[_Filling],
        slots: dict[str, list[pb.WeightVersionShard]],
    ) -> None:
        self._node, self._lease = node, lease
        if len({filling.agent.name for filling in fillings}) < len(fillings):
            raise InvalidInput(
                f"Two slots of version {version.uid!r} have NIXL agents of one name: give each "
                "rank its own `agent_name`"
            )
        kept = list(_first_of_each_box([filling.table for filling in fillings]))
        tables = [f.table.take(rows).tied() for f, rows in zip(fillings, kept, strict=True)]
        if not any(len(table.manifest) for table in tables):
            raise InvalidInput(f"Version {version.uid!r} lists no tensors: check its trainer")
        self.catalog = survey_of(tuple(enumerate(table.manifest for table in tables)))
        # A restarted trainer fills the same version again. Only digests can show that it agrees.
        origins = [
            table.digests if table.is_digested else (f.shard.worker_id, f.shard.manifest_digest)
            for f, table in zip(fillings, tables, strict=True)
        ]
        self.record = outside_record(
            checked_name(version.model_name, version.uid),
            self.catalog,
            all(table.is_digested for table in tables),
            version.created_at_unix_ms,
            origins,
        )
        self.parts = []
        for first, rows, table in zip(fillings, kept, tables, strict=True):
            others = [s for s in slots[first.shard.source_slot_id] if s != first.shard]
            ways = [
                (_who(shard), partial(self._open, first, rows, table, shard))
                for shard in (first.shard, *others, first.shard)
            ]
            self.parts += [Part(table.manifest, ways)] if rows else []

    def confirm(self) -> None:
        self._lease.confirm()

    def _open(
        self,
        first: _Filling,
        rows: list[int],
        table: Table,
        shard: pb.WeightVersionShard,
        kind: str,
    ) -> StockSource:
        agent = first.agent
        if shard != first.shard:  # It stands in only with the very same shards and digests.
            _, agent, theirs = _fetch(self._node, shard)
            if (theirs.manifest, theirs.digests) != (first.table.manifest, first.table.digests):
                raise LinkError("it fills the slot with other shards", lasting=True)
            table = theirs.take(rows)._replace(manifest=table.manifest)
        who = shard.worker_id, shard.manifest_endpoint
        return StockSource(self._node, who, agent, table, self._lease.vouch, kind)


def await_ready(node: Node, uid: str, timeout: float) -> pb.WeightVersion:
    link, deadline, pause = node.link_to(services.REFIT), time.monotonic() + timeout, 0.005
    while True:
        request, left = pb.GetWeightVersionRequest(uid=uid), deadline - time.monotonic()
        try:
            version: pb.WeightVersion = link.call("GetWeightVersion", request, left).version
        except NotFound:
            if left <= 0:
                raise NotFound(
                    f"There is no ModelExpress version {uid!r} after {timeout:g} s: check the uid "
                    "with `weightwire status`, or create it"
                ) from None
        else:
            is_full = version.payload_format == pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR
            if not is_full or version.HasField("object_storage"):
                raise InvalidInput(
                    f"Version {uid!r} is a delta, or lies in object storage: have the trainer "
                    "publish FULL_TENSOR from its memory, or `load` a full checkpoint's folder"
                )
            if version.state != pb.WEIGHT_VERSION_STATE_STAGING:
                return version
            if left <= 0:
                filled = {shard.source_slot_id for shard in _shards(link, uid, 0)}
                empty = [repr(s) for s in version.expected_source_slots if s not in filled]
                raise Unavailable(
                    f"After {timeout:g} s, version {uid!r} still lacks {first_few(empty)}: have "
                    "every rank publish it"
                )
        time.sleep(max(min(pause := min(1.5 * pause, _LONGEST_POLL_SECONDS), left), 0))


def _shards(link: Link, uid: str, patience: float) -> Sequence[pb.WeightVersionShard]:
    request = pb.ListWeightVersionShardsRequest(version_id=uid)
    return list(link.call("ListWeightVersionShards", request, patience).shards)


def _first_answer(
    node: Node,
    lease: VersionLease,
    deadline: float,
    over: threading.Event,
    shards: Sequence[pb.WeightVersionShard],
) -> _Filling | str:
    """Or why there is none. Workers are asked in the listed order, by all readers alike."""
    errors: dict[str, LinkError] = {}
    for attempts in itertools.count(1):
        for shard in shards:
            try:
                lease.vouch()
                return _fetch(node, shard)
            except LinkError as error:
                errors[_who(shard)] = detached(error)
        shards = [shard for shard in shards if not errors[_who(shard)].lasting]
        if not shards or node.closed or (left := deadline - time.monotonic()) <= 0:
            break
        if over.wait(min(pause_after(attempts, node.settings), left)):
            break
    stories = [f"{who}: {error}" for who, error in errors.items()]
    return first_few(stories) or "it is served from memory that the pull would overwrite"


def _fetch(node: Node, shard: pb.WeightVersionShard) -> _Filling:
    request = pb.GetWeightVersionShardManifestRequest(
        version_id=shard.version_id, source_slot_id=shard.source_slot_id
    )
    seconds = node.settings.dial_timeout
    with StockPeer(shard.manifest_endpoint, services.REFIT_WORKER, seconds) as peer:
        text = peer.call("GetWeightVersionShardManifest", request).manifest
    if hashlib.sha256(text).hexdigest() != shard.manifest_digest.lower():
        raise LinkError("its manifest is not the one that it announced", lasting=True)
    try:
        return _Filling(shard, *parse_shard_table(text))
    except InvalidInput as error:
        raise LinkError(f"its manifest is refused ({error})", lasting=True) from None


def _first_of_each_box(tables: Sequence[Table]) -> Iterator[list[int]]:
    """Nothing says that the copies of a box agree, so every reader must take the same one."""
    seen: set[tuple[object, ...]] = set()
    for held in (table.manifest for table in tables):
        rows = []
        for row, axes in enumerate(held.ndim.tolist()):
            box = np.concatenate(
                [c[row, :axes] for c in (held.global_shape, held.offset, held.shape)]
            )
            if (key := (held.names[row], int(held.dtype[row]), box.tobytes())) not in seen:
                seen.add(key)
                rows.append(row)
        yield rows


def _who(shard: pb.WeightVersionShard) -> str:
    return f"{shard.worker_id} at {shard.manifest_endpoint}"
