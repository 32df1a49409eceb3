"""What an earlier version of a model has left in a folder. A loader may well prefer it."""

import contextlib
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput, first_few
from weightwire.layout.manifest import Manifest
from weightwire.storage.fetching.journal import Journal
from weightwire.storage.names import WORK, Choice, is_safe

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_RECORD = f"{WORK}/fetched.json"
_WEIGHT_ENDINGS = (".safetensors", ".safetensors.index.json")


def fetched_into(folder: Path) -> dict[str, list[str]]:
    """The names of the files, by model."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        saved = parse_json((record := folder / _RECORD).read_bytes())
        if saved["format"] > FORMAT_VERSION:
            raise InvalidInput(
                f"{str(record)!r} is in format {saved['format']}: upgrade weightwire, or use "
                "another folder"
            )
        models = saved["models"].items()
        return {str(m): [n for n in map(str, names) if is_safe(n)] for m, names in models}
    return {}


def sweep(
    folder: Path,
    model: str,
    catalog: Manifest,
    choice: Choice,
    remove: Callable[[str], None],
) -> None:
    """Remove what was fetched for this model, is unchanged since, and is no longer part of it.

    All else is the user's, or another model's, and stays. Needs the folder's lock.
    """
    record, fetched = folder / _RECORD, fetched_into(folder)
    before, wanted = set(fetched.get(model, ())), set(filter(choice.takes, catalog.names))
    gone = {name for name in before - catalog.row_of.keys() if choice.takes(name)}
    journal, edited = Journal(folder / WORK / "journal"), []
    for name in sorted(gone):
        if journal.vouches_for(name, folder / name):
            remove(name)
        elif os.path.lexists(folder / name):
            edited.append(name)

    now = {m: kept for m, names in fetched.items() if (kept := sorted(set(names) - wanted))}
    now[model] = sorted(before - gone | wanted)
    if now != fetched:
        (draft := record.with_suffix(".new")).unlink(missing_ok=True)
        with draft.open("x") as file:
            json.dump({"format": FORMAT_VERSION, "models": now}, file)
        draft.replace(record)

    if any(name.endswith(_WEIGHT_ENDINGS) for name in wanted):
        weights = (name for name in os.listdir(folder) if name.endswith(_WEIGHT_ENDINGS))
        edited += [name for name in weights if name not in catalog.row_of]
    if edited:
        names = first_few(sorted(map(repr, set(edited))))
        log.warning(
            "%r also has %s, which this version lacks: remove what is stale.", str(folder), names
        )
