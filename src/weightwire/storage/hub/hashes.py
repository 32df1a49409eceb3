"""The Hub's own hashes: SHA-256 of a large file, and git's SHA-1 or SHA-256 of any other.

A blob is named by its hash, and peers serve it as the commit, so a wrong one would spread and stay.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from weightwire.documents import parse_json
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.storage.disk import local

HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

_STEP_BYTES = 1 << 20


def mismatched(files: Sequence[tuple[Path, str]]) -> set[Path]:
    """Of (path, hash) pairs. What is no hash cannot be compared, and passes."""
    wrong: set[Path] = set()

    def check(file: tuple[Path, str]) -> None:
        path, expected = file
        kinds = [("sha1", True)] if len(expected) == 40 else [("sha256", False), ("sha256", True)]
        if all(_hash_of(path, *kind) != expected for kind in kinds):
            wrong.add(path)

    run_lanes([file for file in files if HASH.fullmatch(file[1])], check, usable_cores())
    return wrong


def _hash_of(path: Path, algorithm: str, as_git: bool) -> str:
    with local.opened(path) as fd:
        header = b"blob %d\0" % os.fstat(fd).st_size
        digest = hashlib.new(algorithm, header * as_git, usedforsecurity=False)
        while data := os.read(fd, _STEP_BYTES):
            digest.update(data)
    return digest.hexdigest()


class Checked:
    """Which copies had their hash, so that each is read for that only once until it changes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def wrong_among(self, files: Sequence[tuple[Path, str]]) -> set[Path]:
        known, stamps = self._read(), {path: local.stamp_of(path.stat()) for path, _ in files}
        due = [(path, tag) for path, tag in files if known.get(tag) != stamps[path]]
        wrong = mismatched(due)
        self._write({tag: stamps[path] for path, tag in due if path not in wrong})
        return wrong

    def add(self, files: Sequence[tuple[Path, str]]) -> None:
        self._write({tag: local.stamp_of(path.stat()) for path, tag in files})

    def _read(self) -> dict[str, str]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(parse_json(self._path.read_bytes()))
        return {}

    def _write(self, stamps: dict[str, str]) -> None:
        """Losing it, to a race or a read-only cache, only means reading them again."""
        if stamps:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                self._path.write_text(json.dumps(self._read() | stamps))
