"""Checking an archive, and removing old versions while others read and write it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from weightwire.layout.blocks import batches
from weightwire.memory.lanes import run_lanes
from weightwire.storage.archive import keys
from weightwire.storage.archive.chain import Chain
from weightwire.storage.archive.records import Commit, Damaged, Part
from weightwire.storage.archive.versions import Archive
from weightwire.storage.archive.writing import fingerprint_of
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import Entry

GRACE_SECONDS = 86400.0  # Until then, files of no version may be those of a save under way.
_BATCH_BYTES = 8 << 20
_LANES = 8


class Pruned(NamedTuple):
    removed: list[Commit]
    bases: list[Commit]  # Older than those to keep, but needed by them.
    nbytes: int


def verify(archive: Archive, commit: Commit, retrier: Retrier) -> None:
    """Rebuild every block, and raise the first fault."""
    archive.catalog(commit.model, commit.parts, retrier)
    for part in commit.parts:
        _verify_part(archive, commit.model, part, retrier)


def _verify_part(archive: Archive, model: str, part: Part, retrier: Retrier) -> None:
    chain, data = Chain(archive, model, part, retrier), keys.of_data(model)
    index, lengths = chain.top, chain.top.manifest.blocks.length
    if fingerprint_of(index.manifest, index.kind, index.digests) != part.fingerprint:
        raise Damaged(archive.show(f"{data}/{part.index}"), "it has the digests of other bytes")

    def check(batch: slice) -> None:
        scratch, blocks = np.empty(lengths[batch].sum(), dtype=np.uint8), np.r_[batch]
        starts = scratch.ctypes.data + np.cumsum(lengths[batch]) - lengths[batch]
        chain.read(blocks, np.column_stack((starts, lengths[batch])))
        patched = blocks[index.has_patch[blocks]]
        if index.whole_file and index.delta and None in chain.patches(index, patched):
            raise Damaged(archive.show(f"{data}/{index.delta.file}"), "a patch is wrong")

    run_lanes(batches(lengths, _BATCH_BYTES), check, _LANES)


def prune(
    archive: Archive, model_key: str, keep: int, grace: float, retrier: Retrier, *, dry_run: bool
) -> Pruned:
    """Commits go first, and the newest of them first, so no listed version ever lacks its data.

    A writer marks the bases that it needs, and then looks whether they are still listed. This
    unlists them, and then looks for marks. So one of the two always sees the other.
    """
    vault = archive.vault
    written = {e.file.name: e.modified for e in vault.list(f"{model_key}/versions", retrier)}
    commits = _all_commits(archive, model_key, retrier)
    removed, bases = _choose(commits, keep)
    for commit in reversed(removed) if not dry_run else ():
        if archive.find(commit.name, retrier) == commit:  # Or its name has been used again.
            vault.delete([keys.of_commit(commit.name)], retrier)

    cutoff, needed = time.time() - grace, set[str]()
    markers = vault.list(f"{model_key}/ranks", retrier)
    for entry in markers:
        with suppress(Damaged):  # Such a one can never be part of a version.
            if entry.modified >= cutoff and entry.file.name.endswith(".json"):
                marker = archive.read_record(entry.file.name, retrier)
                needed |= marker.folders if marker else set()
    as_if_gone = {commit.folder for commit in removed if dry_run}
    left = [c for c in _all_commits(archive, model_key, retrier) if c.folder not in as_if_gone]
    for commit in left:
        needed |= commit.folders

    ended = defaultdict[str, float](lambda: cutoff)
    for commit in removed:
        for folder in commit.folders:
            ended[folder] = max(ended[folder], written.get(keys.of_commit(commit.name), cutoff))
    tombstones = vault.list(f"{model_key}/retired", retrier)
    doomed = [entry for entry in (*markers, *tombstones) if entry.modified < cutoff]
    doomed += [
        entry
        for folder, entry in _data_files(archive, model_key, retrier)
        if folder not in needed and entry.modified <= ended[folder]
    ]
    if not left:  # Until then each pointer still says which versions are older.
        stamps = {commit.stamp for commit in removed}
        for entry in vault.list(f"{model_key}/newest", retrier):
            target = keys.target_of(entry.file.name)
            if target and (target[0] in stamps or entry.modified < cutoff):
                doomed.append(entry)
    if not dry_run:
        vault.delete([entry.file.name for entry in doomed], retrier)
    return Pruned(removed, bases, sum(entry.file.size for entry in doomed))


def _all_commits(archive: Archive, model_key: str, retrier: Retrier) -> list[Commit]:
    """What one that cannot be read needs is not known, so then nothing may be removed."""
    commits, damaged = archive.listed(model_key, retrier)
    if damaged:
        raise damaged[0]
    return commits


def _choose(commits: list[Commit], keep: int) -> tuple[list[Commit], list[Commit]]:
    """Variants go with their version. Versions that have only variants are counted apart."""
    main = [commit.version for commit in reversed(commits) if not commit.variant]
    others = dict.fromkeys(commit.version for commit in reversed(commits))
    for version in main:
        del others[version]
    last = {*main[:keep], *list(others)[:keep]}
    needed = {folder for c in commits if c.version in last for folder in c.folders}
    older = [commit for commit in commits if commit.version not in last]
    bases = [commit for commit in older if commit.folder in needed]
    return [commit for commit in older if commit.folder not in needed], bases


def _data_files(archive: Archive, model_key: str, retrier: Retrier) -> Iterator[tuple[str, Entry]]:
    for entry in archive.vault.list(f"{model_key}/data", retrier):
        if len(parts := entry.file.name.split("/")) == 4 and keys.is_key(parts[2]):
            yield parts[2], entry
