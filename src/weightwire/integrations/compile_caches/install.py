"""From a snapshot into a live folder.

- Files are written in `.weightwire`, inside that folder, where no tool looks.
- A folder that is new appears whole, by one rename. In one that exists each file appears whole, by
  a link, which unlike a rename never replaces. Markers come last.
- Nothing is written through a link.
"""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from weightwire.documents import parse_json
from weightwire.integrations.compile_caches.live import any_of
from weightwire.integrations.compile_caches.pack import DATA, Packed, copy_range
from weightwire.integrations.compile_caches.table import MARKERS
from weightwire.integrations.compile_caches.turns import turn
from weightwire.storage.names import WORK

_MARKER = any_of(MARKERS)
_TRITON_GROUP = "__grp__"


def install(snapshot: Path, files: Mapping[str, Packed], root: Path) -> int:
    """`files` are named by their paths below `root`. Returns how many this call added."""
    if not (missing := _missing(files, root)):
        return 0
    staging = root / WORK / "staging"
    with turn(root / WORK / "install.lock"), open(snapshot / DATA, "rb") as data:
        shutil.rmtree(staging, ignore_errors=True)  # An installer died.
        staging.mkdir()
        try:
            missing = _missing(missing, root)
            for name, packed in missing.items():
                _write(staging / name, root / name, data.fileno(), packed)
            _merge(staging, root)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return len(missing) - len(_missing(missing, root))


def _missing(files: Mapping[str, Packed], root: Path) -> dict[str, Packed]:
    return {name: at for name, at in files.items() if not os.path.lexists(f"{root}/{name}")}


def _write(draft: Path, final: Path, data: int, packed: Packed) -> None:
    draft.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o777 if packed.executable else 0o666
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        if final.name.startswith(_TRITON_GROUP):
            file.write(_moved_group(os.pread(data, packed.size, packed.offset), final.parent))
        elif not copy_range(file.fileno(), data, packed.offset, packed.size):
            raise OSError(errno.EIO, "the snapshot was cut short")
    os.utime(draft, ns=(packed.mtime_ns, packed.mtime_ns))


def _moved_group(text: bytes, folder: Path) -> bytes:
    """Triton lists the files beside it by their absolute paths, and misses if one is not there."""
    try:
        group = parse_json(text)
        paths = group["child_paths"]
        paths.update({name: str(folder / os.path.basename(paths[name])) for name in paths})
    except (ValueError, KeyError, TypeError, AttributeError):
        return text
    return json.dumps(group).encode()


def _merge(staged: Path, live: Path) -> None:
    for name in sorted(os.listdir(staged), key=lambda name: bool(_MARKER.match(name))):
        source, target = staged / name, live / name
        if not source.is_dir():
            with contextlib.suppress(FileExistsError):  # The tool has made it meanwhile.
                os.link(source, target)
        elif not _renamed(source, target) and target.is_dir() and not target.is_symlink():
            _merge(source, target)


def _renamed(source: Path, target: Path) -> bool:
    if os.path.lexists(target):
        return False
    try:
        os.rename(source, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
            raise
        return False
    return True
