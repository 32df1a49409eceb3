"""Seeding: one mapping of a model's files, served both as those files and as its tensors."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from weightwire.errors import NotFound
from weightwire.layout.blocks import BLOCK_BYTES, batches
from weightwire.layout.columns import ints
from weightwire.memory.base import Memory, Placement
from weightwire.memory.digests import XXH3, Digests
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.memory.mapped import MappedFile
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import checked_name, storage_content
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.disk import local
from weightwire.storage.names import Choice
from weightwire.storage.reading.origin import FilesOrigin, Origin
from weightwire.storage.reading.stored import Stored
from weightwire.storage.retrier import Retrier
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.results import operation
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.verbs.fetch import fetch
from weightwire.transfer.verbs.pull_job import Options

log = logging.getLogger(__name__)

_DIGEST_STEP_BYTES = 4 * BLOCK_BYTES
_MAX_DIGEST_LANES = 8


class _Held(Place):
    """Lists what the origin does, so that it has the same version, but reads our own copies."""

    remote = False

    def __init__(self, origin: FilesOrigin, files: Offer) -> None:
        place, self._whole = origin.place, origin.place.is_whole
        self.model, self.commit = place.model, place.commit
        self.mapped: dict[str, MappedFile] = dict(
            zip(files.memory.manifest.names, files.memory.owners, strict=True)
        )
        assert files.catalog is not None
        sizes = zip(files.catalog.names, files.catalog.own_bytes.tolist(), strict=True)
        self._files = {name: File(name, size, "") for name, size in sizes}
        if not place.commit:
            self._files = dict(origin.files)
        self.entry = place.entry if origin.is_listed else ""
        self._stamps = {name: local.stamp_of(file.status) for name, file in self.mapped.items()}

    @property
    def is_whole(self) -> bool:
        return self._whole

    def everything(self) -> Mapping[str, File]:
        return self._files

    def require_access(self, file: File, retrier: Retrier) -> None:
        if file.name not in self.mapped:
            raise _LeftOut(f"{file.name!r} is left out by --include or --exclude")

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        return local.reading(
            self.mapped[file.name].path, self._stamps[file.name], start, end, retrier
        )


class _LeftOut(NotFound):
    pass


def seed(node: Node, origin: FilesOrigin, choice: Choice) -> tuple[Holding, Name | None]:
    """Serve until the node closes. Also returns the name of the tensors, if there are any."""
    options = Options(False, False, True, node.settings.timeout)
    with operation("seed", "discovery", Name()) as clock:
        holding = fetch(node, origin, None, choice, options, clock, spares_hub_cache=True)
    assert holding._offer is not None
    return holding, _offer_tensors(node, origin, holding._offer)


def _offer_tensors(node: Node, origin: FilesOrigin, files: Offer) -> Name | None:
    """`None` where the files are no safetensors checkpoint. A damaged one is an error."""
    place, retrier = _Held(origin, files), Retrier(0, 0)
    try:
        if not any(".safetensors" in name and "/" not in name for name in place.mapped):
            raise _LeftOut("it has no safetensors file at its top")
        stored = (checkpoint := Origin(place, retrier)).open()
    except _LeftOut as error:
        log.warning("Serving %r only as files, for %s.", origin.model, error)
        return None

    owners = [place.mapped[file.name] for file in stored.files]
    address = ints([owner.address for owner in owners])[stored.file] + stored.offset
    memory = Memory(Placement.dense(stored.manifest, address, stored.file), owners)
    record = Record(
        name=checked_name(checkpoint.model, checkpoint.version),
        content=storage_content(checkpoint.version),
        nbytes=stored.manifest.nbytes,
    )
    node.list_pulled(Offer(record, stored.manifest, memory, _digests(stored)), now=True)
    return record.name


def _digests(stored: Stored) -> Digests:
    digests, retrier = np.empty(len(stored.manifest.blocks), dtype=np.uint64), Retrier(0, 0)

    def digest(batch: slice) -> None:
        digests[batch] = stored.digests(batch, XXH3, retrier)

    steps = batches(stored.manifest.blocks.length, _DIGEST_STEP_BYTES)
    run_lanes(steps, digest, min(2 * usable_cores(), _MAX_DIGEST_LANES))
    return digests
