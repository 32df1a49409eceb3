"""Where things lie. No name goes into a path as it is, so any two stay apart on any file system."""

import hashlib
import json
import re

from weightwire.protocol.coordinator_pb2 import Name

_SLUG_LENGTH = 32


def of_model(model: str) -> str:
    return _key(model)


def of_commits(model: str, version: str | None = None) -> str:
    return f"{_key(model)}/versions" + ("" if version is None else f"/{_key(version)}")


def of_commit(name: Name) -> str:
    return f"{of_commits(name.model, name.version)}/{_key(name.variant)}.json"


def of_pointers(model: str) -> str:
    return f"{_key(model)}/newest"


def of_pointer(model: str, version: str, stamp: int) -> str:
    """Their order by name is that of their stamps."""
    return f"{of_pointers(model)}/{stamp:020}-{_key(version)}"


def target_of(pointer: str) -> tuple[int, str] | None:
    """Its stamp, and the key of its commit. `None` for somebody else's file."""
    found = re.fullmatch(r"([^/]+)/newest/([0-9]{20})-([^/]+)", pointer)
    if found is None or not is_key(found[3]):
        return None
    return int(found[2]), f"{found[1]}/versions/{found[3]}/{_key('')}.json"


def of_markers(model: str, version: str | None = None) -> str:
    return f"{_key(model)}/ranks" + ("" if version is None else f"/{_key(version)}")


def of_run(name: Name, run: str) -> str:
    return f"{of_markers(name.model, name.version)}/{_key(run, name.variant)}"


def of_tombstone(model: str, version: str) -> str:
    return f"{_key(model)}/retired/{_key(version)}"


def of_data(model: str) -> str:
    return f"{_key(model)}/data"


def data_folder(name: Name, run: str) -> str:
    """Below `of_data`."""
    return _key(name.version, name.variant, run)


def is_key(text: str) -> bool:
    """What is named otherwise is somebody else's, and is never read or removed."""
    return re.fullmatch(r"([a-z0-9-]+-)?[0-9a-f]{24}", text) is not None


def _key(name: str, *more: str) -> str:
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[-_SLUG_LENGTH:].strip("-")
    digest = hashlib.sha256(json.dumps([name, *more]).encode()).hexdigest()[:24]
    return f"{slug}-{digest}" if slug else digest
