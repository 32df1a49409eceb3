"""One tool's cache in this process: what it takes from the fleet, and what it gives.

A cache only saves time, so whatever goes wrong here becomes a note.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from weightwire.errors import InvalidInput, WeightwireError
from weightwire.integrations.compile_caches.facts import digest, key_of
from weightwire.integrations.compile_caches.install import install
from weightwire.integrations.compile_caches.live import Found, LiveFolders
from weightwire.integrations.compile_caches.pack import Packed
from weightwire.integrations.compile_caches.parts import MAX_PARTS, Directory, Listed, Part, Parts
from weightwire.integrations.compile_caches.snapshots import Snapshots
from weightwire.integrations.compile_caches.table import TOOLS
from weightwire.telemetry import format_bytes

MAX_BYTES = 4 << 30


@contextmanager
def noting(notes: list[str], what: str) -> Iterator[None]:
    try:
        yield
    except (WeightwireError, OSError) as error:
        way_out = ": make room there, or use a folder that this user can write to"
        note = f"{what}: {error}{way_out if isinstance(error, OSError) else ''}"
        if note not in notes:
            notes.append(note)


class Cache:
    def __init__(
        self,
        name: str,
        key: Mapping[str, str],
        directory: Directory,
        snapshots: Snapshots,
        own: Path,
    ) -> None:
        """`own` is weightwire's `cache_dir`, which is no part of any tool's."""
        self.name, self._key = name, key_of(name, key)
        self.received = self.installed = self.compiled = self.published = 0
        self._live = LiveFolders(TOOLS[name], key, own)
        self.notes = [
            f"{name} leaves out {str(path)!r}, which holds more than a cache: give it its own"
            for path in self._live.too_wide
        ]
        self._directory, self._snapshots = directory, snapshots
        self._variant = f"{name}-{digest(self._key)}"
        self.parts = Parts(directory, snapshots, self._variant)
        self._before: dict[str, Found] = {}
        self._asked_for: set[str] = set()

    def install(self, listed: Sequence[Listed]) -> None:
        for part in self._gather(listed):
            by_label: dict[str, dict[str, Packed]] = defaultdict(dict)
            for name, packed in part.files.items():
                label, _, below = name.partition("/")
                by_label[label][below] = packed
            for label, files in by_label.items():
                with noting(self.notes, f"{self.name} was not installed"):
                    self.installed += install(part.snapshot.files, files, self._root_of(label))
                    self.received += len(files)
        with noting(self.notes, f"{self.name} was not listed"):
            self._before = self._live.files()

    def count(self) -> bool:
        """Counts what has been compiled. Returns whether there is anything to serve."""
        files = self._live.files()
        self.compiled = len(self._written(files))
        return bool(files or self.parts.had)

    def publish(self) -> None:
        what = f"{self.name} was not published"
        with noting(self.notes, what), self._snapshots.publishing(self._variant):
            self.parts.serve_all()  # First, for their holders may have gone since.
            for _ in range(MAX_PARTS):  # Each race that is lost uses up a number.
                self._gather(taken := self.parts.among(self._directory.look()))
                self.parts.serve_all()
                files = self._to_add(MAX_BYTES - sum(each.nbytes for each in taken))
                if (added := self.parts.add(files, taken) if files else 0) is not None:
                    self.published += added
                    return

    def report(self) -> dict[str, Any]:
        return {
            "variant": self._variant,
            "key": self._key,
            "folders": list(map(str, self._live.roots.values())),
            "sources": sorted(self.parts.sources),
            "received": self.received,
            "installed": self.installed,
            "compiled": self.compiled,
            "published": self.published,
            "served": self.parts.served,
        }

    def _gather(self, listed: Sequence[Listed]) -> list[Part]:
        """Those that are new to us. One that failed would cost its wait again."""
        parts = []
        room = MAX_BYTES - sum(at.size for p in self.parts.had.values() for at in p.files.values())
        for each in self.parts.among(listed):
            if each.identity in self._asked_for or each.identity in self.parts.had:
                continue
            self._asked_for.add(each.identity)
            with noting(self.notes, f"{self.name} was not received"):
                if each.nbytes > room:
                    raise InvalidInput(f"It is over the limit of {format_bytes(MAX_BYTES)}")
                room -= each.nbytes
                parts.append(self.parts.get(each))
        return parts

    def _root_of(self, label: str) -> Path:
        if label not in self._live.roots:
            raise InvalidInput(
                f"A peer's {label.partition('@')[0]!r} folder works only at the path that it has "
                "there: give every replica the same"
            )
        return self._live.roots[label]

    def _written(self, files: Mapping[str, Found]) -> dict[str, Found]:
        return {name: found for name, found in files.items() if self._before.get(name) != found}

    def _to_add(self, room: int) -> dict[str, Found]:
        """Nothing tells which of the older files this model has used, so the first part has all.

        Later ones have only what was compiled, or the fleet would collect every host's leftovers.
        """
        files = self._live.files()
        known = {name for part in self.parts.had.values() for name in part.files}
        if not known and _size(files) <= room:
            return files
        news = {name: found for name, found in self._written(files).items() if name not in known}
        if _size(news) > room or not (news or known):
            raise InvalidInput(
                f"It is over the limit of {format_bytes(MAX_BYTES)}: give this model folders of "
                "its own, or leave the cache out of `compile_caches`"
            )
        return news


def _size(files: Mapping[str, Found]) -> int:
    """With an upper bound on the index."""
    return sum(found.size + len(ascii(name)) * 2 + 80 for name, found in files.items())
