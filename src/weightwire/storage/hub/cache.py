"""One model's part of the cache that `huggingface_hub` keeps, and that `from_pretrained` reads.

`refs/BRANCH` has a commit, `trees/COMMIT.json` lists its files, and `snapshots/COMMIT/NAME` links
to `blobs/HASH`. A file there may also be a plain one.
"""

import contextlib
import json
import logging
import math
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

from weightwire.documents import is_size, parse_json
from weightwire.storage.base import File
from weightwire.storage.hub.address import COMMIT
from weightwire.storage.hub.hashes import HASH, Checked
from weightwire.storage.names import WORK

log = logging.getLogger(__name__)

Tree = dict[str, dict[str, Any]]
"""By name: `size`, `blob_id`, and for a large file `lfs_sha256`, `lfs_size` and `xet_hash`."""

_TREE_FORMAT = 1
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)
_MAX_EDITED_BYTES = 64 << 20  # People edit configs and tokenizers. A larger file is damaged.


def blob_of(entry: dict[str, Any]) -> str:
    """Empty where it is unknown. The Hub stars out the hashes of a model that it refuses."""
    name = entry.get("lfs_sha256") or entry.get("blob_id")
    return name if isinstance(name, str) and HASH.fullmatch(name) else ""


def checked_tree(tree: object) -> Tree:
    """Raises `ValueError`."""
    if not isinstance(tree, dict) or not all(
        isinstance(entry, dict) and is_size(entry.get("size")) for entry in tree.values()
    ):
        raise ValueError("it is no list of files")
    return tree


def is_blob_of(folder: Path, path: Path) -> bool:
    """Whether the folder is in a snapshot, and the path among its model's blobs or shared ones."""
    models = [above.parent for above in folder.parents if above.name == "snapshots"]
    stores = [s for m in models for s in (m / "blobs", m.parent / "blobs" / path.name[:2])]
    return bool(HASH.fullmatch(path.name)) and path.parent in map(Path.resolve, stores)


class HubCache:
    def __init__(self, cache: str | Path, repository: str) -> None:
        self.root = Path(cache, "models--" + repository.replace("/", "--")).absolute()
        self.checked = Checked(self.root / WORK / "checked-1.json")  # Its format's number.

    def age_of(self, revision: str) -> float:
        """Of what it says that a branch is, in seconds."""
        try:
            return time.time() - (self.root / "refs" / revision).stat().st_mtime
        except (OSError, ValueError):
            return math.inf

    def commit_of(self, revision: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := (self.root / "refs" / revision).read_text().strip()):
                return commit
        return ""

    def tree(self, commit: str) -> Tree | None:
        with contextlib.suppress(*_UNREADABLE):
            saved = self._saved_tree(commit)
            if saved["format_version"] == _TREE_FORMAT:
                return checked_tree(saved["files"])
        return None

    def contents(self, commit: str) -> Tree:
        """The files that are here, which may be any of the commit's."""
        snapshot, tree = self.root / "snapshots" / commit, {}
        for path in filter(Path.is_file, snapshot.rglob("*")):
            blob = Path(os.readlink(path)).name if path.is_symlink() else ""
            tree[str(path.relative_to(snapshot))] = {"size": path.stat().st_size, "blob_id": blob}
        return tree

    def copy_of(self, commit: str, name: str, file: File) -> Path | None:
        """`name` is from the model's top. Another commit may have brought the same blob."""
        places = [self.root / "blobs" / file.tag] if HASH.fullmatch(file.tag) else []
        if all(part not in ("", "..") for part in name.split("/")):
            places.append(self.root / "snapshots" / commit / name)
        for path in places:
            with contextlib.suppress(OSError, ValueError):
                if path.is_file() and path.stat().st_size == file.size:
                    return path
        return None

    def place_for(self, commit: str, name: str, tag: str) -> tuple[str, str]:
        """Below the root: where a file goes, and where a link to it goes if there is one."""
        seen = f"snapshots/{commit}/{name}"
        return (f"blobs/{tag}", seen) if HASH.fullmatch(tag) else (seen, "")

    def keep_edits(self, commit: str, name: str) -> None:
        """Of a file that is not as the commit has it, and is about to be replaced."""
        path, kept = self.root / "snapshots" / commit / name, self.root / WORK / "edited" / name
        with contextlib.suppress(OSError):  # Where it cannot be kept, it cannot be replaced.
            if path.is_file() and path.stat().st_size <= _MAX_EDITED_BYTES:
                kept.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, kept)
                log.warning("Replacing %r, which was changed. It is kept as %r.", name, str(kept))

    def remember(self, revision: str, commit: str, tree: Tree | None, *, is_sure: bool) -> None:
        """A branch that the Hub did not confirm may be older than the one that is here."""
        known = self.commit_of(revision)
        if revision != commit and known != commit and (is_sure or not known):
            self._write(f"refs/{revision}", commit)
        if tree is not None and all(map(blob_of, tree.values())) and self._lacks_tree(commit):
            saved = {"format_version": _TREE_FORMAT, "files": tree}
            self._write(f"trees/{commit}.json", json.dumps(saved, indent=1))

    def _saved_tree(self, commit: str) -> Any:
        return parse_json((self.root / "trees" / f"{commit}.json").read_bytes())

    def _lacks_tree(self, commit: str) -> bool:
        """One of a later format is no use to us, but is to the library that wrote it."""
        with contextlib.suppress(*_UNREADABLE):
            if self._saved_tree(commit)["format_version"] > _TREE_FORMAT:
                return False
        return self.tree(commit) is None

    def _write(self, name: str, text: str) -> None:
        draft = self.root / f".{uuid.uuid4().hex}"
        try:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(self.root / name)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
