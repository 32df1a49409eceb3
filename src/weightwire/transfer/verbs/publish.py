"""Publishing: digest the caller's tensors or a snapshot of them, serve them, and announce them."""

import os
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from weightwire.errors import Conflict, InvalidInput, Unavailable
from weightwire.layout.manifest import Manifest
from weightwire.layout.survey import catalog_of
from weightwire.memory.base import Memory
from weightwire.memory.digests import KINDS, Digests
from weightwire.memory.window import digest_blocks
from weightwire.protocol.coordinator_pb2 import AnnounceReply, Name, Rank, Record
from weightwire.protocol.names import MAX_RANKS, check_count, check_text, show
from weightwire.storage.archive.committing import has_content, taken
from weightwire.telemetry import Operation
from weightwire.transfer.contents.folder import hold_folder, paths_in
from weightwire.transfer.contents.given import inspect, require_torch
from weightwire.transfer.contents.staging import Loan, Snapshot
from weightwire.transfer.deltas.snapshots import SnapshotPatches
from weightwire.transfer.discovery.heartbeat import LISTED, Heartbeat
from weightwire.transfer.discovery.lookup import (
    VersionLookup,
    may_go_without_coordinator,
    warn_of_archive_alone,
)
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.results import Report, facts_of
from weightwire.transfer.serving.offer import Offer, Provenance
from weightwire.transfer.verbs.saving import config_of

if TYPE_CHECKING:
    from weightwire.memory.tensors import Rows


class PlaceInJob(NamedTuple):
    """A publisher's place in its job, as far as the caller gave it."""

    rank: int | None
    world_size: int | None
    run: str | None

    @classmethod
    def checked(cls, rank: object, world_size: object, run: object) -> "PlaceInJob":
        return cls(
            None if rank is None else check_count("rank", rank, 0, MAX_RANKS - 1),
            None if world_size is None else check_count("world_size", world_size, 1, MAX_RANKS),
            None if run is None else check_text("run", run),
        )


def publish(
    node: Node,
    record: Record,
    tensors: object,
    place: PlaceInJob,
    clock: Operation,
    *,
    copy: bool,
    dtype: object,
    delta: bool,
) -> Holding:
    copy = copy or delta
    if isinstance(tensors, os.PathLike):
        return _publish_folder(node, record, tensors, place, clock, copy or dtype is not None)
    require_torch()
    loan, base, one_by_one = None, None, _comes_one_by_one(tensors)
    node.listen()
    with ExitStack() as on_failure:
        if copy or dtype is not None or one_by_one:
            from weightwire.memory.conversions import parse_conversions

            conversions = parse_conversions(dtype)
            if delta and (base := node.staging.borrow_latest(record.name)):
                on_failure.callback(base[1].give_back)
            loan = node.staging.borrow(record.name, "publish")
            on_failure.callback(loan.give_back)
        if loan is not None and isinstance(tensors, Iterable) and one_by_one:
            clock.switch("staging")
            memory, rows = loan.slot.collect(tensors, conversions), loan.slot.rows
            clock.switch("planning")
        else:
            memory, named, rows, _ = inspect(tensors, writable=False)
        rank = _rank_of(place, rows)
        if rank is None and not rows.names:
            raise InvalidInput(f"There are no tensors to publish as {show(record.name)}")
        to_digest = memory
        if loan is not None and not one_by_one:
            with clock.during("staging"):
                theirs, memory = memory, loan.slot.mirror(rows, memory.manifest, conversions)
                loan.slot.copy_from(rows, theirs, memory)
            # They have the same bytes, and a GPU digests them thirty times as fast as the host.
            to_digest = (
                theirs if theirs.has_kernel and theirs.manifest == memory.manifest else memory
            )

        catalog = catalog_of(memory.manifest, alone=rank is None)
        clock.switch("digests")
        memory.wait_for_devices()
        digests = digest_blocks(to_digest, memory.placement.digest_kind, node.pool)
        offer = first_offer(record, catalog, memory, digests, rank)
        if node.archive is not None:
            offer.provenance = Provenance(config=config_of(tensors))
        if base is not None:
            offer.patches, record.base = SnapshotPatches(memory, *base), base[0].version
        offer, report = _announce(node, offer, clock)
        on_failure.pop_all()

    if loan is None:
        return Holding(node, offer.record, offer, named.copy, report)
    node.staging.note_latest(loan, Snapshot(record.name.version, memory, digests), as_base=delta)
    held = partial(_hand_out, loan, record.name)
    return Holding(node, offer.record, offer, held, report, on_release=loan.give_back)


def _publish_folder(
    node: Node, record: Record, path: object, place: PlaceInJob, clock: Operation, copies: bool
) -> Holding:
    if copies or place.rank or (place.world_size or 1) > 1:
        raise InvalidInput(
            "A folder is served as it is, by one process: leave out `copy`, `delta`, `dtype` and "
            "the ranks"
        )
    node.listen()
    clock.switch("digests")
    folder, memory, digests = hold_folder(path)
    offer, report = _announce(
        node, first_offer(record, memory.manifest, memory, digests, None), clock
    )
    paths = partial(paths_in, folder, memory.manifest)
    return Holding(node, offer.record, offer, paths, report, path=folder)


def _announce(node: Node, offer: Offer, clock: Operation) -> tuple[Offer, Report]:
    clock.switch("publication")
    _, heartbeat = node.listen()
    with ExitStack() as on_failure:
        on_failure.callback(node.release, [offer], 0)
        archived_stamp = _consult_archive(node, offer)
        node.admit_readers(offer)
        _list(node, heartbeat, offer, archived_stamp)
        on_failure.pop_all()
    if offer.record.stamp:
        node.remember_stamp(offer.record)
    stages = clock.stop()
    report = Report(offer.memory.manifest.nbytes, 0, sum(stages.values()), stages)
    clock.facts |= facts_of(report) | ({} if offer.rank is None else {"rank": offer.rank.number})
    return offer, report


def _list(node: Node, heartbeat: Heartbeat, offer: Offer, archived_stamp: int) -> None:
    """Bytes that are archived keep their place in the order, as they would with any holder."""

    def stamp(value: int) -> None:
        if offer.rank is None:
            offer.record.stamp = value
        else:
            offer.rank.since = value

    patience = None if may_go_without_coordinator(node) else node.settings.timeout
    stamp(archived_stamp)
    try:
        reply = heartbeat.announce(offer, patience)
    except Unavailable as error:
        if patience is not None:
            raise
        warn_of_archive_alone(node, error)
        stamp(archived_stamp or time.time_ns())
        return heartbeat.keep_listed(offer)
    if archived_stamp and reply.outcome not in LISTED:  # The coordinator knows of later events.
        stamp(0)
        reply = heartbeat.announce(offer, node.settings.timeout)
    if reply.outcome == AnnounceReply.TAKEN and _rename(node, offer, reply.record):
        reply = heartbeat.announce(offer, node.settings.timeout)
    if reply.outcome not in LISTED:
        raise _conflict(offer, reply)


def _consult_archive(node: Node, offer: Offer) -> int:
    """Refuse a name that it has other bytes under. Returns the stamp of the same bytes, or 0.

    If it is silent now, `save` finds that out.
    """
    if (archive := node.archive) is None:
        return 0
    name, rank = offer.record.name, offer.rank
    commit, tombstone = VersionLookup(node, node.settings.timeout).ask_archive(
        lambda _, retrier: (archive.find(name, retrier), archive.tombstone(name, retrier))
    ) or (None, None)
    attempts = (0, 0) if rank is None else node.count_attempt(name, rank)
    offer.provenance = offer.provenance._replace(tombstone=tombstone, attempts=attempts)
    place = (0, 1) if rank is None else (rank.number, rank.world_size)
    if commit is not None and not has_content(commit, offer.content, *place):
        _rename(node, offer, commit.record)
        if not has_content(commit, offer.content, *place):
            raise taken(commit, archive)
    return 0 if commit is None else commit.stamp


def _comes_one_by_one(tensors: object) -> bool:
    from torch import Tensor, nn

    others = (Mapping, nn.Module, Tensor, str, bytes)
    return isinstance(tensors, Iterable) and not isinstance(tensors, others)


def _rank_of(place: PlaceInJob, rows: "Rows") -> Rank | None:
    """`None` for a publisher that is alone."""
    from weightwire.memory.jobs import place_in_job, run_of_job

    (rank, world_size, run), (own_rank, job_size) = place, place_in_job()
    if rows.distributed:
        rank = own_rank if rank is None else rank
        world_size = job_size if world_size is None else world_size
    elif rank is None and rows.boxes and job_size > 1 and world_size != 1:
        raise InvalidInput(
            f"These Shards come from a job of {job_size} ranks: pass `rank`, `world_size` and "
            "`run`, or `rank=0` if this process has the whole version"
        )
    if (rank or 0) >= (world_size or 1):
        raise InvalidInput(f"rank={rank} needs a `world_size` above that, not {world_size or 1}")
    if (world_size or 1) == 1:
        return None
    if rank is None or (run is None and not rows.distributed):
        raise InvalidInput(
            f"world_size={world_size} needs `rank`, and a `run` that all ranks share and that is "
            "new each time that the job starts"
        )
    number = check_count("world_size", world_size, 1, MAX_RANKS)
    return Rank(number=rank, world_size=number, run=run or run_of_job())


def first_offer(
    record: Record, catalog: Manifest, memory: Memory, digests: Digests, rank: Rank | None
) -> Offer:
    record.content = _content(memory, memory.placement.digest_kind, digests)
    record.nbytes = catalog.nbytes
    if rank is None:
        return Offer(record, catalog, memory, digests)
    rank.content, rank.catalog = record.content, catalog.digest
    return Offer(record, None, memory, digests, rank=rank, whole=False)


def _content(memory: Memory, kind: str, digests: Digests) -> str:
    return f"{kind}:{memory.manifest.content_digest(digests)}"


def _rename(node: Node, offer: Offer, theirs: Record) -> bool:
    """The same bytes have another id on a host than on a device. Says whether it took that kind."""
    memory, rank, content = offer.memory, offer.rank, theirs.content
    if rank is not None:
        content = (
            theirs.shares[rank.number].content if len(theirs.shares) == rank.world_size else ""
        )
    kind = content.partition(":")[0]
    if kind == memory.placement.digest_kind or kind not in KINDS:
        return False
    offer.record.content = _content(memory, kind, digest_blocks(memory, kind, node.pool))
    if rank is not None:
        rank.content = offer.record.content
    return True


def _conflict(offer: Offer, reply: AnnounceReply) -> Conflict:
    name, rank = show(offer.record.name), offer.rank
    if reply.outcome == AnnounceReply.RETIRED:
        return Conflict(f"While it was being published, {name} was retired: publish it again")
    if rank is not None and reply.outcome == AnnounceReply.RIVALLED:
        return Conflict(
            f"Run {rank.run!r} of {name} already has another rank {rank.number}, or a world size "
            f"other than {rank.world_size}: give each process its own `rank`, and a restarted job "
            "a new `run`"
        )
    return Conflict(
        f"Other bytes are already held as {name}: publish under a new version, or retire this one "
        "first"
    )


def _hand_out(loan: Loan, name: Name) -> dict[str, Any]:
    """Tensors that the caller has seen are never reused for another version."""
    if (slot := loan.keep()) is None:
        raise InvalidInput(f"The snapshot of {show(name)} is gone: read `tensors` before release()")
    return slot.named()
