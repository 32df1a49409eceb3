"""Files by name: which names are safe, which are chosen, and the catalog that lists them."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from weightwire.errors import InvalidInput, LayoutMismatch, NotFound, first_few
from weightwire.layout.columns import ints
from weightwire.layout.dtypes import DTYPES
from weightwire.layout.manifest import Manifest

FILES = "files"
"""The variant of a pinned checkpoint that is its files."""
WORK = ".weightwire"
"""Where a fetch keeps its lock, its journal and its unfinished files, inside its folder."""
MAX_FILES = 50_000  # Each is a mapping, and Linux allows a process 65,530.

_BYTE = next(code for code, dtype in enumerate(DTYPES) if dtype.name == "uint8")
_MAX_PART_BYTES, _MAX_NAME_BYTES = 255, 3072


def is_bookkeeping(name: str) -> bool:
    """Whether it belongs to a tool, and not to the model. Git would even run what it finds."""
    parts = name.lower().split("/")
    return WORK in parts or ".git" in parts or parts[:2] == [".cache", "huggingface"]


def require_safe(names: Sequence[str], where: str) -> None:
    """Refuse names that could lead out of a folder, or that no folder can have."""
    if unsafe := [name for name in names if not is_safe(name)]:
        limits = f" (a name has under {_MAX_NAME_BYTES:,} bytes, and a part {_MAX_PART_BYTES})"
        is_long = any(len(name.encode(errors="replace")) > _MAX_PART_BYTES for name in unsafe)
        raise InvalidInput(
            f"{where} has files named {first_few([repr(name[:200]) for name in unsafe])}, which "
            f"cannot lie inside a folder{limits * is_long}: rename them at the source, or leave "
            "them out with `exclude`"
        )
    folders = {name[:at] for name in names for at, c in enumerate(name) if c == "/"}
    if both := sorted(map(repr, folders.intersection(names))):
        raise InvalidInput(
            f"{where} has {first_few(both)} both as a file and as a folder: rename one at the "
            "source, or leave it out with `exclude`"
        )


def is_safe(name: str) -> bool:
    try:
        parts = name.encode().split(b"/")
    except UnicodeEncodeError:
        return False
    return (
        all(part not in (b"", b".", b"..") and len(part) <= _MAX_PART_BYTES for part in parts)
        and sum(map(len, parts)) + len(parts) <= _MAX_NAME_BYTES
        and "\0" not in name
        and not is_bookkeeping(name)
    )


def catalog_of_files(sizes: Iterable[tuple[str, int]]) -> Manifest:
    listed = sorted(sizes)
    names, shapes = [name for name, _ in listed], [[size] for _, size in listed]
    catalog = Manifest.of_whole(names, [_BYTE] * len(names), shapes)
    catalog.validate()
    return catalog


class Choice(NamedTuple):
    """Patterns as the Hub's library reads them: `*` also matches slashes, and `dir/` is `dir/*`."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()

    @classmethod
    def checked(cls, include: object, exclude: object) -> "Choice":
        if (included := _patterns("include", include)) == () and include is not None:
            raise InvalidInput("`include` is empty, so it matches no file: leave it out for all")
        return cls(included, _patterns("exclude", exclude))

    def of(self, catalog: Manifest, where: str) -> Manifest:
        """The files to have, as a manifest. Refuses a catalog that is not one of files."""
        if not ((catalog.ndim == 1) & (catalog.dtype == _BYTE)).all():
            raise LayoutMismatch(
                f"{where} is made of tensors, so it cannot fill a folder: pass tensors as `into`, "
                f"or use fetch() for a checkpoint's files"
            )
        rows = [row for name, row in sorted(catalog.row_of.items()) if self.takes(name)]
        if not rows:
            present = first_few([repr(name) for name in catalog.names]) or "none"
            raise NotFound(
                f"No file of {where} is left by include={list(self.include)} and "
                f"exclude={list(self.exclude)}: it has {present}"
            )
        if len(rows) > MAX_FILES:
            raise InvalidInput(
                f"{where} has {len(rows):,} files, and the limit is {MAX_FILES:,}: name a "
                "subfolder, or choose fewer with `include`"
            )
        wanted = catalog.untied(ints(rows))
        require_safe(wanted.names, where)
        return wanted

    def takes(self, name: str) -> bool:
        included, excluded = (any(fnmatchcase(name, p) for p in patterns) for patterns in self)
        return (included or not self.include) and not excluded

    def may_take_from(self, folder: str) -> bool:
        if any(fnmatchcase(each, p) for p in self.exclude for each in (folder, f"{folder}/")):
            return False
        stems = [re.split(r"[*?[]", pattern)[0] for pattern in self.include or ["*"]]
        return any(stem.startswith(f"{folder}/") or folder.startswith(stem) for stem in stems)


def _patterns(what: str, given: object) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else [] if given is None else given
    patterns = list(items) if isinstance(items, Iterable) else [None]
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise InvalidInput(
            f"`{what}` takes a pattern such as '*.json', or a list of them, not {repr(given)[:80]}"
        )
    return tuple(sorted(p.removeprefix("./") + "*" * p.endswith("/") for p in map(str, patterns)))
