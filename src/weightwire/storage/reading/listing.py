"""Which of a folder's or repository's files make up its checkpoint, and which tensors of each."""

import contextlib
import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from weightwire.errors import InvalidInput, NotFound, first_few
from weightwire.layout.manifest import Manifest
from weightwire.storage.reading.safetensors import LFS_POINTER, Entry

log = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf")
_NUMBERED = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.safetensors")


class Listing(NamedTuple):
    where: str  # Names the folder or repository in errors.
    files: list[str]
    file_of: Mapping[str, str]  # What the index says, where there is one.
    index_name: str = ""

    def catalog(self, entries: Sequence[list[Entry]]) -> tuple[Manifest, list[list[Entry]]]:
        """Given each file's entries: the tensors in file order, and the entries that they are."""
        kept = [
            [entry for entry in found if self.file_of.get(entry.name, file) == file]
            for file, found in zip(self.files, entries, strict=True)
        ]
        flat = [entry for found in kept for entry in found]
        names = [entry.name for entry in flat]
        catalog = Manifest.of_whole(names, [e.dtype for e in flat], [e.shape for e in flat])
        if len(catalog.row_of) != len(catalog):
            twice = sorted({repr(n) for row, n in enumerate(names) if catalog.row_of[n] != row})
            raise InvalidInput(
                f"Several files in {self.where} hold {first_few(twice)}: remove the stale ones, "
                f"add a {INDEX}, or name one file"
            )
        if absent := [repr(name) for name in self.file_of if name not in catalog.row_of]:
            raise InvalidInput(
                f"The index of {self.where} lists {first_few(absent)}, which its files lack: "
                "save or download the checkpoint again"
            )
        catalog.validate()
        return catalog, kept


def choose_files(
    where: str,
    present: Collection[str],
    read: Callable[[str], bytes],
    index: str | None = None,
    *,
    quiet: bool = False,
) -> Listing:
    """An index decides. Without one it is `model.safetensors`, or else every safetensors file."""
    # Dotfiles are what macOS and interrupted copies leave behind.
    top = sorted(name for name in present if "/" not in name and not name.startswith("."))
    indexes = [name for name in top if name.endswith(".safetensors.index.json")]
    named = index is not None
    if not named and (INDEX in indexes or (len(indexes) == 1 and SINGLE not in top)):
        index = INDEX if INDEX in indexes else indexes[0]
    if index is not None:
        file_of = _weight_map(f"{index!r} in {where}", read(index))
        files = sorted(set(file_of.values()))
        # transformers leaves the old index behind when it saves one file over several.
        if named or SINGLE not in top or any(file in present for file in files):
            _require(where, files, present, "its index names")
            if not (named or quiet):
                _warn_of_rivals(where, files, top)
            return Listing(where, files, file_of, index)
    files = [SINGLE] if SINGLE in top else [name for name in top if name.endswith(".safetensors")]
    if not files:
        others = [repr(n) for n in top if n.endswith(_OTHER_FORMATS) and n != "training_args.bin"]
        if others:
            raise InvalidInput(
                f"{where} has only {first_few(others)}, and weightwire reads only safetensors: "
                "convert them, for example with transformers' save_pretrained()"
            )
        raise NotFound(
            f"{where} has no safetensors file: name the folder or subfolder that has them"
        )
    for stem, count in {(m[1], m[3]) for m in map(_NUMBERED.fullmatch, files) if m}:
        if f"{stem}-00000-of-{count}.safetensors" not in present:  # A few tools count from zero.
            expected = [f"{stem}-{n + 1:05}-of-{count}.safetensors" for n in range(int(count))]
            _require(where, expected, present, "its other files count on")
    return Listing(where, files, {})


def require_indexed_files(
    where: str, present: Collection[str], read: Callable[[str], bytes]
) -> None:
    """For a fetch, to which an index that makes no sense is just a file."""
    with contextlib.suppress(InvalidInput):
        choose_files(where, present, read, quiet=True)


def _warn_of_rivals(where: str, files: list[str], top: list[str]) -> None:
    """Other loaders would read these too, or instead: transformers prefers the single file."""
    series = {(m[1], m[3]) for m in map(_NUMBERED.fullmatch, files) if m}
    rivals = [m[0] for m in map(_NUMBERED.fullmatch, top) if m and (m[1], m[3]) in series]
    if ignored := [repr(name) for name in (SINGLE, *rivals) if name in top and name not in files]:
        log.warning("Ignoring %s, which the index of %s does not list.", first_few(ignored), where)


def _weight_map(shown: str, text: bytes) -> dict[str, str]:
    if text.startswith(LFS_POINTER):
        raise InvalidInput(f"{shown} is a Git LFS pointer: run `git lfs pull`")
    try:
        file_of = json.loads(text)["weight_map"]  # Given bytes, json copes with a BOM and UTF-16.
        if not (paths := [PurePosixPath(file) for file in set(file_of.values())]):
            raise ValueError("it lists no tensor")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        detail = f" ({error})" if isinstance(error, ValueError) else ""
        raise InvalidInput(
            f"{shown} is not JSON with a weight_map from tensors to files{detail}: "
            "save or download it again"
        ) from None
    strays = (p for p in paths if p.is_absolute() or ".." in p.parts or "\0" in str(p))
    if outside := [repr(str(path)) for path in strays]:
        raise InvalidInput(f"{shown} points outside that folder, at {first_few(outside)}")
    plain = {file: str(PurePosixPath(file)) for file in set(file_of.values())}
    return {name: plain[file] for name, file in file_of.items()}


def _require(where: str, files: list[str], present: Collection[str], why: str) -> None:
    if absent := [repr(file) for file in files if file not in present]:
        raise NotFound(
            f"{where} lacks {first_few(absent)}, which {why}: finish copying, uploading or "
            "downloading it"
        )
