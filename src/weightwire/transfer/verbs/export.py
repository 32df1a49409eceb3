"""An archived version as an ordinary Hugging Face checkpoint. It needs no torch."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from weightwire.documents import parse_object
from weightwire.errors import Conflict, InvalidInput
from weightwire.layout.blocks import batches
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import ints
from weightwire.layout.dtypes import CASTABLE, DTYPES
from weightwire.layout.layers import layer_order
from weightwire.layout.ledger import Ledger
from weightwire.layout.manifest import Manifest
from weightwire.memory.arena import allocate_for
from weightwire.memory.digests import XXH3
from weightwire.memory.host import ADDRESS_SPACE
from weightwire.protocol.names import decode_metadata
from weightwire.storage.archive.records import Commit
from weightwire.storage.archive.versions import Archive
from weightwire.storage.reading import safetensors
from weightwire.storage.reading.listing import INDEX, SINGLE
from weightwire.storage.retrier import Retrier
from weightwire.storage.vaults import open_vault
from weightwire.telemetry import Stopwatch
from weightwire.transfer.node import Node
from weightwire.transfer.origins.archive_source import Archived
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.lanes import read_missing
from weightwire.transfer.reading.sources import Sources

CONFIG = "config.json"
FILE_BYTES = 5 * 10**9
_DTYPE_KEYS = {"dtype", "torch_dtype"}


def require_room(folder: Path) -> None:
    if taken := sorted(folder.glob("*.safetensors*")):
        raise Conflict(f"{str(taken[0])!r} is already there: export into a folder with no weights")


def export(
    node: Node, archive: Archive, commit: Commit, folder: Path, file_bytes: int
) -> list[str]:
    """Returns the files that it wrote. A config that is already in the folder stays."""
    timeout, vault = node.settings.timeout, open_vault(folder)
    retrier, config = Retrier(timeout, timeout), _config_of(commit, folder)
    (origin := Archived(node, archive, commit, timeout)).stands_alone = True
    catalog = origin.catalog
    wanted = catalog.untied(ints(_rows_to_write(catalog, bool(config.get("tie_word_embeddings")))))
    files = list(batches(wanted.own_bytes, file_bytes, len(wanted)))
    names = [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
    names, written = names if names[1:] else [SINGLE], list[str]()

    def put(name: str, chunks: Iterator[bytes | memoryview], size: int) -> None:
        vault.put(name, chunks, size, retrier)
        written.append(name)

    try:
        with Sources(node, commit.name, origin, timeout, Stopwatch("wire")) as sources:
            sources.join(XXH3, set())
            for name, some in zip(names, files, strict=True):
                rows = sorted(range(len(wanted))[some], key=lambda row: -wanted.itemsize[row])
                part = wanted.untied(ints(rows))
                tensors = [(n, part.dtype[r], part.tensor(r)[0]) for n, r in part.row_of.items()]
                header = safetensors.header_for(tensors, {})
                data = _bytes_of(node, sources, part, catalog)
                put(name, chain([header], data), len(header) + part.nbytes)
        texts = {}
        if config and not (folder / CONFIG).exists():
            texts[CONFIG] = config | dict.fromkeys(config.keys() & _DTYPE_KEYS, _dtype_of(wanted))
        if names[1:]:
            where = {
                n: file for file, some in zip(names, files, strict=True) for n in wanted.names[some]
            }
            texts[INDEX] = {"metadata": {"total_size": wanted.nbytes}, "weight_map": where}
        for name, value in texts.items():
            text = json.dumps(value, indent=2, sort_keys=True).encode() + b"\n"
            put(name, iter([text]), len(text))
    except BaseException:
        vault.delete(
            written, retrier
        )  # Half a checkpoint would only be in the way of the next try.
        raise
    return written


def _config_of(commit: Commit, folder: Path) -> dict[str, Any]:
    if (path := folder / CONFIG).exists():
        try:
            return parse_object(path.read_bytes())
        except (OSError, ValueError) as error:
            raise InvalidInput(f"{str(path)!r} cannot be read ({error}): remove it") from None
    config = decode_metadata(commit.metadata).get("config")
    return config if isinstance(config, dict) else parse_object(commit.config or "{}")


def _rows_to_write(catalog: Manifest, ties_embeddings: bool) -> list[int]:
    """Every name, but for a head that transformers will tie by itself."""
    rows, group = [], Counter(catalog.tie.tolist())
    for name in sorted(catalog.names, key=layer_order):
        row = catalog.row_of[name]
        if DTYPES[catalog.dtype[row]].safetensors is None or name == "__metadata__":
            raise InvalidInput(f"safetensors cannot hold {name!r} ({catalog.show(row)}): pull it")
        if not (ties_embeddings and name == "lm_head.weight" and group[catalog.tie[row]] > 1):
            rows.append(row)
    return rows


def _dtype_of(wanted: Manifest) -> str:
    """The trainer's config names that of its own weights, which may have been cast."""
    most = max(CASTABLE, key=lambda code: wanted.own_bytes[wanted.dtype == code].sum())
    return DTYPES[most].name


def _bytes_of(
    node: Node, sources: Sources, wanted: Manifest, catalog: Manifest
) -> Iterator[memoryview]:
    """Half of `buffer_bytes` at a time, or one tensor."""
    for batch in batches(wanted.own_bytes, node.settings.buffer_bytes // 2):
        some = wanted.untied(ints(range(len(wanted))[batch]))
        fill = Fill(allocate_for(some), node.pool)
        fill.want(Ledger(needs_of(some, catalog, False, False)))
        read_missing(fill, sources, is_main=False)
        fill.copy_ties()
        for address, length in fill.memory.placement.runs.tolist():
            yield ADDRESS_SPACE[address : address + length]
