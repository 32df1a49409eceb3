"""One model's part of the cache that `huggingface_hub` keeps, and that `from_pretrained` reads.

`refs/BRANCH` has a commit, `trees/COMMIT.json` lists its files, and `snapshots/COMMIT/NAME` links
to `blobs/HASH`. A file there may also be a plain one.
"""

import contextlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from weightwire.storage.base import File
from weightwire.storage.hub_address import COMMIT

Tree = dict[str, dict[str, Any]]
"""By name: `size`, `blob_id`, and for a large file `lfs_sha256`, `lfs_size` and `xet_hash`."""

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_TREE_FORMAT = 1


def blob_of(entry: dict[str, Any]) -> str:
    """Empty where it is unknown. The Hub stars out the hashes of a model that it refuses."""
    name = entry.get("lfs_sha256") or entry.get("blob_id")
    return name if isinstance(name, str) and _HASH.fullmatch(name) else ""


def checked_tree(tree: object) -> Tree:
    """Raises `ValueError`."""
    if not isinstance(tree, dict) or not all(
        isinstance(entry, dict) and type(entry.get("size")) is int and 0 <= entry["size"] < 2**62
        for entry in tree.values()
    ):
        raise ValueError("it is no list of files")
    return tree


class HubCache:
    def __init__(self, cache: str, repository: str) -> None:
        self.root = Path(cache, "models--" + repository.replace("/", "--")).absolute()

    def commit_of(self, revision: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            if COMMIT.fullmatch(commit := (self.root / "refs" / revision).read_text().strip()):
                return commit
        return ""

    def tree(self, commit: str) -> Tree | None:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads((self.root / "trees" / f"{commit}.json").read_bytes())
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
        places = [self.root / "blobs" / file.tag] if _HASH.fullmatch(file.tag) else []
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
        return (f"blobs/{tag}", seen) if _HASH.fullmatch(tag) else (seen, "")

    def remember(self, revision: str, commit: str, tree: Tree | None) -> None:
        if revision != commit and self.commit_of(revision) != commit:
            self._write(f"refs/{revision}", commit)
        if tree is not None and all(map(blob_of, tree.values())) and self.tree(commit) is None:
            saved = {"format_version": _TREE_FORMAT, "files": tree}
            self._write(f"trees/{commit}.json", json.dumps(saved, indent=1))

    def _write(self, name: str, text: str) -> None:
        draft = self.root / f".{uuid.uuid4().hex}"
        try:
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(self.root / name)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
