"""Saving what an offer serves to the archive."""

import json
import os
import sys
import time
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path

from weightwire.errors import Conflict, InvalidInput
from weightwire.memory.patches import DENSEST
from weightwire.protocol.coordinator_pb2 import Name, TallyRequest
from weightwire.protocol.names import show
from weightwire.storage.archive import keys
from weightwire.storage.archive.committing import Committer
from weightwire.storage.archive.records import Commit
from weightwire.storage.archive.versions import Archive
from weightwire.storage.archive.writing import Shards, Step, fingerprint_of, write_part
from weightwire.storage.retrier import Retrier
from weightwire.telemetry import Operation
from weightwire.transfer.deltas.snapshots import SnapshotPatches
from weightwire.transfer.discovery.lookup import VersionLookup, warn_once
from weightwire.transfer.node import Node
from weightwire.transfer.serving.offer import Offer

_CLOCK_SECONDS = 1.0  # Object stores give times in whole seconds.


def save(node: Node, offer: Offer, clock: Operation) -> None:
    if (archive := node.archive) is None:
        raise InvalidInput(
            "There is nowhere to save to: give connect() an `archive`, or set WEIGHTWIRE_ARCHIVE, "
            "to a folder or an s3://, gs:// or az:// address"
        )
    _require_fit(offer)
    record, rank, model = offer.record, offer.rank, offer.record.name.model
    retrier = Retrier(node.settings.timeout, node.settings.stall_timeout)
    number, world_size = (0, 1) if rank is None else (rank.number, rank.world_size)
    run = uuid.uuid4().hex if rank is None else rank.run
    draft = _draft_of(offer, keys.data_folder(record.name, run))
    committer = Committer(archive, draft, number, world_size, run, retrier)
    if committer.is_done():
        return
    shards = Shards(offer.memory, offer.digests, offer.content, node.pool)
    for step in (_step_of(node, archive, offer, retrier), None):
        with clock.during("wire"):
            part = write_part(archive, model, f"{draft.folder}/{number:05}", shards, step, retrier)
        _require_name(node, archive, offer, retrier)
        committer.mark(replace(draft, parts=[part]))
        if step is None or part.is_whole or archive.find(step.commit.name, retrier) == step.commit:
            break  # Or else its base has just been pruned.
    clock.facts |= {"nbytes": offer.memory.manifest.nbytes, "wire_bytes": part.stored_bytes}
    known = [] if rank is None else [share.content for share in offer.record.shares]
    committer.commit(known, _age_of_job(run))


def config_of(module: object) -> str:
    """That of a transformers model, so that an export can be loaded by itself."""
    config = getattr(module, "config", None)
    if not callable(to_json := getattr(config, "to_json_string", None)):
        return ""
    found = json.loads(to_json())
    found["architectures"] = found.get("architectures") or [
        type(module).__name__.removeprefix("FSDP")
    ]
    return json.dumps(found)


def _require_fit(offer: Offer) -> None:
    name, catalog, held = show(offer.record.name), offer.catalog, offer.memory.manifest
    if catalog is not None and not (offer.whole and held.row_of.keys() == catalog.row_of.keys()):
        raise InvalidInput(
            f"This copy has only part of {name}, or has cast it: call save() where it was "
            "published, or after a pull with no `into`"
        )


def _require_name(node: Node, archive: Archive, offer: Offer, retrier: Retrier) -> None:
    """A save that is late must not bring back a version that has been retired."""
    name, before = offer.record.name, offer.provenance.tombstone
    ask = TallyRequest(claim=offer.claim, count=0)
    tally = VersionLookup(node, 0).ask_directory(
        lambda *_: node.directory.tally(ask, 0), watches=False, lists=True
    )
    is_lost = offer.lost_name or (tally is not None and tally.retired)
    if is_lost or (before is not None and archive.tombstone(name, retrier) not in (before, b"")):
        raise Conflict(f"Since it was published, {show(name)} was retired: publish it again")


def _draft_of(offer: Offer, folder: str) -> Commit:
    record, rank = offer.record, offer.rank
    return Commit(
        model=record.name.model,
        version=record.name.version,
        variant=record.name.variant,
        content=offer.content,
        stamp=record.stamp or (rank.since if rank else 0) or time.time_ns(),
        nbytes=record.nbytes,
        metadata=record.metadata_json,
        base=record.base,
        run=record.run if rank is None else rank.run,
        shares=[[share.manifest.hex(), share.content] for share in record.shares if rank is None],
        unchecked=record.unchecked,
        config=offer.provenance.config,
        attempts=list(offer.provenance.attempts),
        folder=folder,
        parts=[],
    )


def _step_of(node: Node, archive: Archive, offer: Offer, retrier: Retrier) -> Step | None:
    """Only if the archive has the very bytes that the delta starts from."""
    patches, manifest = offer.patches, offer.memory.manifest
    if not isinstance(patches, SnapshotPatches) or patches.base_manifest != manifest:
        return None
    ours = offer.record.name
    name = Name(model=ours.model, version=patches.base_version, variant=ours.variant)
    try:
        commit = archive.find(name, retrier)
    except InvalidInput:  # A damaged base is no reason to lose this version too.
        return None
    if commit is None:
        warn_once(
            node,
            f"Saving {ours.model!r} whole (its base {name.version!r} is not in the archive): to "
            "store only deltas, save every version that is published.",
        )
        return None
    kind = offer.memory.placement.digest_kind
    same = manifest.digest.hex(), fingerprint_of(manifest, kind, patches.base_digests)
    for part in commit.parts:
        if (part.manifest, part.fingerprint) == same:
            return Step(commit, part, patches.base_digests, partial(patches.of, densest=DENSEST))
    return None


def _age_of_job(run: str) -> float | None:
    """Ranks of torch.distributed start together, so none has saved before this process began."""
    jobs = sys.modules.get("weightwire.memory.jobs")
    if jobs is None or not jobs.is_run_of_job(run):
        return None
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    began = ticks / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(time.CLOCK_BOOTTIME) - began + _CLOCK_SECONDS
