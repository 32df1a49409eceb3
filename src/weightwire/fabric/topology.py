"""A node's place in the network, and how far apart two places are."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from weightwire.settings import Settings

log = logging.getLogger(__name__)

Place = Mapping[str, str]

_FOLDER_VARIABLE = "DYN_TOPOLOGY_MOUNT_PATH"
_FOLDER = "/etc/dynamo/topology"
_MAX_VALUE_BYTES = 256


def find_place(settings: Settings) -> dict[str, str]:
    given = settings.topology or _read_folder(Path(os.environ.get(_FOLDER_VARIABLE) or _FOLDER))
    for level in given.keys() - settings.topology_levels:
        _warn_once(f"Ignoring the topology level {level!r}: add it to `topology_levels` to use it")
    return {level: given[level] for level in settings.topology_levels if level in given}


def distance(ours: Place, theirs: Place, levels: Sequence[str], same_machine: bool) -> int:
    """How many of our own levels are narrower than the narrowest that we share with them.

    A level that one side lacks neither joins nor separates. Everybody has a host: where one side
    does not name it, running under one kernel decides. A level inside a host, such as `numa`, has
    the same few values on every host, so it counts only once the host is known to be shared.
    """
    own = own_levels(ours, levels)
    shared = 0
    for count, level in enumerate(own, 1):
        if level in ours and level in theirs:
            if ours[level] != theirs[level]:
                break
            shared = count
        elif level == "host":
            if not same_machine:
                break
            shared = count
    return len(own) - shared


def own_levels(ours: Place, levels: Sequence[str]) -> list[str]:
    if "host" not in levels:
        at = levels.index("numa") if "numa" in levels else len(levels)
        levels = (*levels[:at], "host", *levels[at:])
    return [level for level in levels if level in ours or level == "host"]


def _read_folder(folder: Path) -> dict[str, str]:
    """One file a level. Kubernetes keeps its own bookkeeping there under names with a dot."""
    try:
        files = [file for file in folder.iterdir() if not file.name.startswith(".")]
    except FileNotFoundError:
        return {}
    except OSError as error:
        _warn_once(f"Ignoring the topology folder {str(folder)!r}: {error.strerror}")
        return {}
    place = {}
    for file in files:
        try:
            if file.is_file():
                with file.open("rb") as opened:
                    text = opened.read(_MAX_VALUE_BYTES).decode("utf-8-sig", "replace")
                if value := text.strip():
                    place[file.name.lower()] = value
        except OSError as error:
            _warn_once(f"Ignoring the topology file {str(file)!r}: {error.strerror}")
    return place


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
