"""The versions that stock clients have been given, and which of their files those expect.

Each is an entry of the cache, with a record inside it. The two are evicted together, and every
coordinator that shares the folder sees both. The newest snapshot has the latest record.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput, Unavailable
from weightwire.modelexpress.server.models.asked import is_on_hub
from weightwire.storage.fetching.cache import Cache, checked_sizes
from weightwire.storage.names import WORK, Choice

FORMAT_VERSION = 1

_RECORD = f"{WORK}/modelexpress.json"
_WEIGHTS = ("*.bin", "*.safetensors", "*.h5", "*.msgpack", "*.ckpt.index", "*.iop", "*.gas")
_IMAGES = ("png", "jpg", "jpeg", "gif", "webp", "svg", "ico", "bmp", "tif", "tiff")
_SKIPPED_ON_HUB: tuple[str, ...] = (".*", "README.md", "*/*")
_SKIPPED_ON_HUB += tuple(f"*.{ending}" for kind in _IMAGES for ending in (kind, kind.upper()))


class Snapshot(NamedTuple):
    model: str
    version: str  # Of its entry in the cache.
    revision: str  # What pins it again: a commit, or the fingerprint of a prefix.
    sizes: dict[str, int]  # Of all the files that clients may ask for, whether here yet or not.

    def names(self, *, ignore_weights: bool) -> list[str]:
        wanted = Choice(exclude=_WEIGHTS if ignore_weights else ())
        return sorted(filter(wanted.takes, self.sizes))


def parts_of(model: str) -> tuple[Choice, Choice]:
    """What is downloaded in one go. The weights come last, so the rest never waits for them."""
    skipped = _SKIPPED_ON_HUB if is_on_hub(model) else ()
    return Choice(exclude=(*skipped, *_WEIGHTS)), Choice(_WEIGHTS, skipped)


def offered(model: str, sizes: Iterable[tuple[str, int]]) -> dict[str, int]:
    parts = parts_of(model)
    return {name: size for name, size in sizes if any(part.takes(name) for part in parts)}


def recorded(cache: Cache, model: str) -> list[tuple[Snapshot, Path]]:
    """The newest first, each with its folder."""
    found = []
    for entry, _ in cache.survey():
        # A record that is unusable costs nothing: the next download of that version writes it.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            if entry.model == model:
                saved = parse_json((record := entry.path / _RECORD).read_bytes())
                sizes = checked_sizes(saved["files"])
                snapshot = Snapshot(model, entry.version, str(saved["revision"]), sizes)
                if saved["format"] <= FORMAT_VERSION:
                    found.append((record.stat().st_mtime_ns, snapshot, entry.path))
    found.sort(key=lambda each: each[0], reverse=True)
    return [(snapshot, folder) for _, snapshot, folder in found]


def record(snapshot: Snapshot, folder: Path, *, as_newest: bool) -> None:
    """One that had no record becomes the newest in any case. Needs a lease on the folder."""
    path, draft = folder / _RECORD, folder / WORK / f"{uuid.uuid4().hex}.new"
    saved = {"format": FORMAT_VERSION, "revision": snapshot.revision, "files": snapshot.sizes}
    text = json.dumps(saved, sort_keys=True).encode()
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if (number := parse_json(path.read_bytes())["format"]) > FORMAT_VERSION:
            raise InvalidInput(
                f"{str(path)!r} is in format {number}: upgrade weightwire on the coordinator, or "
                "give it another `cache_dir` (WEIGHTWIRE_CACHE_DIR)"
            )
    try:
        if as_newest or not path.exists() or path.read_bytes() != text:
            draft.write_bytes(text)
            now = time.time_ns()  # The file system's own clock is too coarse to order them.
            os.utime(draft, ns=(now, now))
            draft.replace(path)
    except OSError as error:
        raise Unavailable(
            f"{str(folder)!r} cannot be written to ({error.strerror}): make room, or give the "
            "coordinator another `cache_dir` (WEIGHTWIRE_CACHE_DIR)"
        ) from None
