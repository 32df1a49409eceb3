"""Finding versions in an archive, and their indexes."""

import logging
import re
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TypeVar

from cachetools import LRUCache

from weightwire.errors import Unavailable, detached
from weightwire.layout.manifest import MAX_SHARDS, Manifest
from weightwire.layout.survey import catalog_of, survey_of
from weightwire.memory.lanes import run_lanes
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.storage.archive import index, keys, records
from weightwire.storage.archive.index import Index
from weightwire.storage.archive.records import Commit, Damaged, Part, checksum_of
from weightwire.storage.base import File
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import Entry, Vault, open_vault

log = logging.getLogger(__name__)

_LANES = 16
_REMEMBERED_PARTS = 200_000
_LEAST_ROWS = 200
_MAX_TOMBSTONE_BYTES = 1024
_A = TypeVar("_A")
_B = TypeVar("_B")


class Archive:
    """For any thread. Making one asks nothing of the store."""

    def __init__(self, uri: str) -> None:
        self.vault: Vault = open_vault(uri)
        self._lock = threading.Lock()
        self._commits: LRUCache[File, Commit | Damaged] = LRUCache(
            _REMEMBERED_PARTS, lambda each: len(each.parts) + 1 if isinstance(each, Commit) else 1
        )
        self._manifests: LRUCache[str, Manifest] = LRUCache(
            2 * MAX_SHARDS, lambda manifest: max(len(manifest), _LEAST_ROWS)
        )

    @cached_property
    def uri(self) -> str:
        return self.vault.uri

    def find(self, name: Name, retrier: Retrier) -> Commit | None:
        key = keys.of_commit(name)
        if (commit := self.read_record(key, retrier)) is not None and commit.name != name:
            raise Damaged(self.show(key), "it is that of another version")
        return commit

    def versions(self, model: str, retrier: Retrier) -> list[Commit]:
        """Of every variant, oldest first. One that is damaged hides no other."""
        return self.listed(keys.of_model(model), retrier)[0]

    def listed(self, model_key: str, retrier: Retrier) -> tuple[list[Commit], list[Damaged]]:
        def read(entry: Entry) -> Commit | Damaged | None:
            with self._lock:
                if (known := self._commits.get(entry.file)) is not None:
                    return known
            try:
                found: Commit | Damaged | None = self.read_record(entry.file.name, retrier)
                if isinstance(found, Commit) and keys.of_commit(found.name) != entry.file.name:
                    raise Damaged(self.show(entry.file.name), "it is that of another version")
            except Damaged as error:
                log.warning("%s.", found := detached(error))
            if found is not None:
                with self._lock:
                    self._commits[entry.file] = found
            return found

        entries = [e for e in self.vault.list(f"{model_key}/versions", retrier) if _is_commit(e)]
        with self._lock:
            is_known = all(entry.file in self._commits for entry in entries)
        found = list(map(read, entries)) if is_known else self.each(read, entries)
        commits = sorted((c for c in found if isinstance(c, Commit)), key=lambda c: c.stamp)
        return commits, [error for error in found if isinstance(error, Damaged)]

    def model_keys(self, retrier: Retrier) -> list[str]:
        return sorted(filter(keys.is_key, self.vault.folders(retrier)))

    def retire(self, model: str, version: str, retrier: Retrier) -> bool:
        """Frees the name, and says whether it was in use. Its data stays, for later deltas."""
        folders = keys.of_markers(model, version), keys.of_commits(model, version)
        found, nonce = False, uuid.uuid4().hex.encode()
        self.vault.put(keys.of_tombstone(model, version), [nonce], len(nonce), retrier)
        for folder in folders:  # Markers first, or a rank could commit it again.
            names = [entry.file.name for entry in self.vault.list(folder, retrier)]
            self.vault.delete(names, retrier)
            found |= bool(names)
        return found

    def tombstone(self, name: Name, retrier: Retrier) -> bytes:
        """It differs after each `retire`, so a writer can tell of one with no clock."""
        key = keys.of_tombstone(name.model, name.version)
        return self.vault.get(key, _MAX_TOMBSTONE_BYTES, retrier) or b""

    def unsaved_ranks(self, name: Name, retrier: Retrier) -> list[int]:
        """Of the run that has saved last, if it is not complete."""
        listed = self.vault.list(keys.of_markers(name.model, name.version), retrier)
        ranks = defaultdict[tuple[str, int], set[int]](set)
        for entry in sorted(listed, key=lambda entry: entry.modified, reverse=True):
            if found := re.fullmatch(r"(.+)/(\d{1,5})-of-(\d{1,5})\.json", entry.file.name):
                ranks[found[1], int(found[3])].add(int(found[2]))
        return next((sorted({*range(size)} - saved) for (_, size), saved in ranks.items()), [])

    def read_record(self, key: str, retrier: Retrier) -> Commit | None:
        data = self.vault.get(key, records.MAX_BYTES, retrier)
        return None if data is None else Commit.decode(data, self.show(key))

    def index(self, model: str, file: str, checksum: str, retrier: Retrier) -> Index:
        key = f"{keys.of_data(model)}/{file}"
        if (data := self.vault.get(key, index.MAX_BYTES, retrier)) is None:
            raise self.gone(key)
        if checksum_of(data) != checksum:
            raise Damaged(self.show(key), "it fails its checksum")
        return Index.decode(data, self.show(key))

    def manifests(self, model: str, parts: Sequence[Part], retrier: Retrier) -> list[Manifest]:
        """They are the same at every step, so only the first step reads an index for them."""
        with self._lock:
            known = {part.manifest: self._manifests.get(part.manifest) for part in parts}
        found = {digest: manifest for digest, manifest in known.items() if manifest is not None}
        missing = {part.manifest: part for part in parts if part.manifest not in found}
        indexes = self.each(
            lambda p: self.index(model, p.index, p.checksum, retrier), missing.values()
        )
        for digest, each in zip(missing, indexes, strict=True):
            self.remember(each.manifest)
            found[digest] = each.manifest
        return [found[part.manifest] for part in parts]

    def remember(self, manifest: Manifest) -> None:
        with self._lock:
            self._manifests[manifest.digest.hex()] = manifest

    def catalog(self, model: str, parts: Sequence[Part], retrier: Retrier) -> Manifest:
        """Refuses parts that do not add up, as a reader of the ranks themselves would."""
        manifests, unlike = self.manifests(model, parts, retrier), dict[str, tuple[int, Manifest]]()
        for number, (part, manifest) in enumerate(zip(parts, manifests, strict=True)):
            unlike.setdefault(part.content, (number, manifest))
        if len(parts) == 1:
            return catalog_of(manifests[0], alone=True)
        return survey_of(tuple(unlike.values()))

    def each(self, work: Callable[[_A], _B], items: Iterable[_A]) -> list[_B]:
        """`map`, with several requests in flight."""
        given, results = list(items), dict[int, _B]()

        def one(number: int) -> None:
            results[number] = work(given[number])

        run_lanes(range(len(given)), one, _LANES if self.vault.remote else 1)
        return [results[number] for number in range(len(given))]

    def show(self, key: str) -> str:
        return f"{self.uri}/{key}"

    def gone(self, key: str) -> Unavailable:
        return Unavailable(
            f"{self.show(key)!r} is not there: if its version has been pruned, use a later one"
        )


def _is_commit(entry: Entry) -> bool:
    *_, version, variant = parts = entry.file.name.split("/")
    return (
        len(parts) == 4
        and variant.endswith(".json")
        and all(map(keys.is_key, (version, variant.removesuffix(".json"))))
    )
