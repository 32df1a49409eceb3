"""Writing one rank's files. Every byte is checked after it has been copied out of the tensors."""

import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash

from weightwire.errors import Conflict
from weightwire.layout.blocks import batches
from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.recutting import words_of
from weightwire.memory import gil
from weightwire.memory.base import Memory
from weightwire.memory.buffers import BufferPool
from weightwire.memory.digests import Digests, digest_runs
from weightwire.memory.host import copy_bytes
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.memory.mapped import CutShort
from weightwire.memory.patches import apply_patches
from weightwire.memory.window import open_window
from weightwire.storage.archive import keys
from weightwire.storage.archive.index import WHOLE, Delta, Index
from weightwire.storage.archive.records import Commit, Part, checksum_of
from weightwire.storage.archive.versions import Archive
from weightwire.storage.reading import safetensors
from weightwire.storage.retrier import Retrier

MAX_CHAIN = 15  # Deltas after one whole version.
_MAX_DELTA_SHARE = 0.5  # Of the shards' size: for one delta, and for all those of a chain.
_BATCH_BYTES = 8 << 20
_MAX_LANES = 8


class Step(NamedTuple):
    """How the shards differ from a part that is in the archive."""

    commit: Commit
    part: Part
    base_digests: Digests
    patches_of: Callable[[Ints], Sequence[bytes | None]]


@dataclass(frozen=True)
class Shards:
    memory: Memory
    digests: Digests
    content: str
    pool: BufferPool

    def copies(self, blocks: Ints) -> Iterator[tuple[np.ndarray, Ints]]:
        """A batch at a time, end to end in memory of its own. Yields that, and its runs."""
        memory, table = self.memory, self.memory.manifest.blocks
        for batch in batches(table.length[blocks], min(_BATCH_BYTES, self.pool.slot_bytes)):
            lengths, rows = table.length[some := blocks[batch]], table.row[blocks[batch]]
            data = np.empty(lengths.sum(), dtype=np.uint8)
            runs = np.column_stack((data.ctypes.data + np.cumsum(lengths) - lengths, lengths))
            try:
                if not memory.still_allocated(rows):
                    raise CutShort
                with open_window(memory, some, self.pool, to_digest=True) as window:
                    window.gather()
                    for target, source, length in np.column_stack(
                        (runs[:, 0], window.runs)
                    ).tolist():
                        copy_bytes(target, source, length)
                rows = rows[digest_runs(memory.placement.digest_kind, runs) != self.digests[some]]
            except CutShort:
                pass
            if len(rows):
                raise Conflict(
                    f"{memory.manifest.names[rows[0]]!r} has changed since it was published: call "
                    "save() before the next step and before release(), or publish with `copy=True`"
                )
            yield data, runs


def fingerprint_of(manifest: Manifest, kind: str, digests: Digests) -> str:
    return f"{kind}:{manifest.content_digest(digests)}"


def write_part(
    archive: Archive, model: str, stem: str, shards: Shards, step: Step | None, retrier: Retrier
) -> Part:
    """`stem` is a data folder and a rank. A whole part has its delta too, for those who follow."""
    manifest, kind = shards.memory.manifest, shards.memory.placement.digest_kind
    stem, stored = f"{stem}-{uuid.uuid4().hex[:12]}", list[int]()

    def put(name: str, chunks: Iterator[bytes | memoryview], size: int) -> None:
        archive.vault.put(f"{keys.of_data(model)}/{name}", chunks, size, retrier)
        stored.append(size)

    delta, needs, chain_bytes = None, list[str](), 0
    if step is not None:
        patches, most = _sound_patches(shards, step), _MAX_DELTA_SHARE * manifest.nbytes
        lengths = ints([WHOLE if patch is None else len(patch) for patch in patches])
        size = int(np.where(lengths == WHOLE, manifest.blocks.length, lengths).sum())
        if len(step.part.needs) < MAX_CHAIN and step.part.chain_bytes + size <= most:
            needs = [step.commit.folder, *step.part.needs]
            chain_bytes = step.part.chain_bytes + size
        if size <= most:
            checksums = [xxhash.xxh3_64_intdigest(patch or b"") for patch in patches]
            base = step.part.index, step.part.checksum, step.commit.content
            table = lengths, np.array(checksums, dtype=np.uint64), step.base_digests
            delta = Delta(f"{stem}.delta", *base, *table)
            if size := size if needs else int(lengths.clip(0).sum()):
                put(delta.file, _delta_chunks(shards, patches, with_blocks=bool(needs)), size)

    whole_file, offsets = "", np.zeros(len(manifest), dtype=np.int64)
    if not needs:
        header, rows = _header_of(manifest)
        sizes, whole_file = manifest.own_bytes[rows], f"{stem}.safetensors"
        offsets[rows] = len(header) + np.cumsum(sizes) - sizes
        data = (each.data for each, _ in shards.copies(manifest.blocks.of(rows)))
        put(whole_file, chain([header], data), len(header) + manifest.nbytes)
    encoded = Index(manifest, kind, shards.digests, whole_file, offsets, delta).encode()
    put(f"{stem}.index", iter([encoded]), len(encoded))
    archive.remember(manifest)
    return Part(
        content=shards.content,
        manifest=manifest.digest.hex(),
        fingerprint=fingerprint_of(manifest, kind, shards.digests),
        index=f"{stem}.index",
        checksum=checksum_of(encoded),
        stored_bytes=sum(stored),
        is_whole=not needs,
        has_delta=delta is not None,
        needs=needs,
        chain_bytes=chain_bytes,
    )


def _sound_patches(shards: Shards, step: Step) -> list[bytes | None]:
    """Undoing each must give the base's digest, for no holder will be there to make up for it."""
    manifest, kind = shards.memory.manifest, shards.memory.placement.digest_kind
    table = manifest.blocks
    patches: list[bytes | None] = [None] * len(table)

    @gil.in_short_turns()
    def make(batch: slice) -> None:
        made = dict(enumerate(step.patches_of(np.r_[batch]), batch.start))
        blocks = ints([block for block, patch in made.items() if patch is not None])
        for _, runs in shards.copies(blocks):
            some, blocks = blocks[: len(runs)], blocks[len(runs) :]
            words = words_of(manifest, table.row[some])
            sound = apply_patches([made[block] for block in some.tolist()], runs, words, undo=True)
            for block in some[
                sound & (digest_runs(kind, runs) == step.base_digests[some])
            ].tolist():
                patches[block] = made[block]

    run_lanes(batches(table.length, 4 * _BATCH_BYTES), make, min(usable_cores(), _MAX_LANES))
    return patches


def _delta_chunks(
    shards: Shards, patches: Sequence[bytes | None], *, with_blocks: bool
) -> Iterator[bytes | memoryview]:
    bare = ints([block for block, patch in enumerate(patches) if patch is None and with_blocks])
    copies = (
        data.data[address - data.ctypes.data :][:length]
        for data, runs in shards.copies(bare)
        for address, length in runs.tolist()
    )
    for patch in patches:
        if patch or (patch is None and with_blocks):
            yield patch or next(copies)


def _header_of(manifest: Manifest) -> tuple[bytes, Ints]:
    """And the rows in the file's order: the widest elements first, which keeps all aligned."""
    rows = np.flatnonzero(manifest.leads)
    rows = rows[np.argsort(-manifest.itemsize[rows], kind="stable")]
    repeats, taken = Counter(manifest.names), {*manifest.names, "__metadata__"}
    tensors, boxes = [], {}
    for row in rows.tolist():
        key = name = manifest.names[row]
        while key in taken and (key != name or repeats[name] > 1 or name == "__metadata__"):
            key += f"#{row}"
        taken.add(key)
        axes, (whole, _) = int(manifest.ndim[row]), manifest.tensor(row)
        shape, offset = (
            column[row, :axes].tolist() for column in (manifest.shape, manifest.offset)
        )
        tensors.append((key, int(manifest.dtype[row]), shape))
        if key != name or tuple(shape) != whole:
            boxes[key] = {"name": name, "offset": offset, "global_shape": whole}
    metadata = {"weightwire.shards": json.dumps(boxes)} if boxes else {}
    return safetensors.header_for(tensors, metadata), rows
