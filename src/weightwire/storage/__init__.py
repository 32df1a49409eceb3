"""Safetensors checkpoints as sources. `base` has the contract, and each kind of place a module."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from weightwire.errors import InvalidInput, NotFound
from weightwire.storage.base import Origin
from weightwire.storage.folder import FolderOrigin
from weightwire.storage.hub import HubOrigin

_REPOSITORY = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*(?:@.+|/)?", re.ASCII)
_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".gguf", ".json")


def pin(uri: object, revision: object, patience: float) -> Origin:
    """Resolve a name that may move, such as a branch or a path, to a version that cannot."""
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str) or text in ("", "file://") or "\0" in text:
        raise InvalidInput(f"Expected a folder, a safetensors file or a Hub model, not {uri!r}")
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InvalidInput(f"The revision must be a string that is not empty, not {revision!r}")

    scheme, separator, rest = text.partition("://")
    if separator and scheme == "hf":
        repository, _, named = rest.rstrip("/").partition("@")
        if named and revision and unquote(named) != revision:
            raise InvalidInput(f"{text!r} names another revision than {revision!r}: give only one")
        return HubOrigin(repository, revision or unquote(named) or "main", patience)
    if separator and scheme != "file":
        raise InvalidInput(
            f"{text!r} cannot be read: give a folder, a safetensors file, or a Hub model as "
            "ORG/NAME or hf://ORG/NAME"
        )
    path = Path(
        os.path.expanduser(unquote(re.sub(r"^localhost(?=/)", "", rest)) if separator else text)
    )
    if os.path.lexists(path):
        return FolderOrigin(path, revision)
    if isinstance(uri, str) and _REPOSITORY.fullmatch(text) and not text.endswith(_FILE_ENDINGS):
        return pin(f"hf://{text}", revision, patience)
    raise NotFound(f"There is no file or folder {text!r}: check the path")


def pin_again(model: str, version: str, patience: float) -> Origin:
    """The checkpoint that some process has pinned under these names."""
    origin = pin(model if os.path.isabs(model) else f"hf://{model}", version, patience)
    if origin.version != version:
        raise NotFound(f"{version!r} is not a commit of {model!r}")
    return origin
