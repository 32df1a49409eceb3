"""Files as sources, and as destinations.

A *place* (`base`) is on `disk`, on the `hub` or in a store of `objects`, and the last two speak
`http`. `reading` makes shards of one, and `fetching` puts its files into a folder. `vaults` can be
written too, and hold the `archive`. A `retrier` bounds every request.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

from weightwire.errors import InvalidInput, NotFound, Unavailable
from weightwire.protocol.coordinator_pb2 import Name
from weightwire.protocol.directory_client import DirectoryClient
from weightwire.storage.base import Place
from weightwire.storage.disk.folder import FolderPlace
from weightwire.storage.hub import address as hub_address
from weightwire.storage.hub.notes import SharedNotes
from weightwire.storage.hub.place import HubPlace
from weightwire.storage.names import FILES
from weightwire.storage.objects.place import SCHEMES, ObjectPlace
from weightwire.storage.reading.origin import FilesOrigin, Origin
from weightwire.storage.retrier import UNANSWERED_SECONDS, Retrier

_O = TypeVar("_O", bound=Origin)


class Reach(NamedTuple):
    """How one verb reaches storage."""

    timeout: float
    stall_timeout: float
    directory: DirectoryClient | None
    cache_dir: Path

    def first_retrier(self) -> Retrier:
        return Retrier(self.timeout, self.stall_timeout, UNANSWERED_SECONDS)


def pin(uri: object, revision: object, reach: Reach, kind: type[_O]) -> _O:
    """Resolve a name that may move, such as a branch or a path, to a version that cannot."""
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InvalidInput(f"The revision must be a string that is not empty, not {revision!r}")
    origin = kind(_place_at(uri, revision, reach), reach.first_retrier())
    origin.require(revision)
    return origin


def pin_again(name: Name, reach: Reach) -> Origin:
    """What some process has pinned under this name."""
    is_hub = not os.path.isabs(name.model) and "://" not in name.model
    uri, revision = "hf://" * is_hub + name.model, name.version.partition("-")[0]
    origin = pin(uri, revision, reach, FilesOrigin if name.variant == FILES else Origin)
    if (origin.version, origin.variant) != (name.version, name.variant):
        raise NotFound(f"{name.version!r} is not a revision of {name.model!r}")
    return origin


def is_remote(model: str) -> bool:
    return not os.path.isabs(model)


def local_path(uri: object, what: str) -> Path:
    """A path as people write them: with `~`, or as a file:// address."""
    text = os.fspath(uri) if isinstance(uri, os.PathLike) else uri
    if not isinstance(text, str) or text.lower() in ("", "file://") or "\0" in text:
        raise InvalidInput(f"Expected {what}, not {uri!r}")
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() == "file":
        text = unquote(re.sub(r"^localhost(?=/)", "", rest))
        if "\0" in text:
            raise InvalidInput(f"Expected {what}, not {uri!r}")
    elif separator and re.fullmatch(r"[A-Za-z][\w+.-]*", scheme):
        raise InvalidInput(f"Expected {what}, not {text.partition('?')[0]!r}")
    return Path(os.path.expanduser(text))


def _place_at(uri: object, revision: str | None, reach: Reach) -> Place:
    def on_hub(text: str, *, is_page: bool = False) -> Place:
        address = hub_address.parse(text, revision, is_page=is_page)
        shared_notes = SharedNotes(reach.directory, reach.timeout)
        return HubPlace(address, reach.first_retrier(), shared_notes, reach.cache_dir)

    text = uri.strip() if isinstance(uri, str) and not os.path.lexists(uri) else ""
    scheme, separator, rest = text.partition("://")
    if separator and scheme.lower() == "hf":
        return on_hub(rest)
    if separator and scheme.lower() in SCHEMES:
        return ObjectPlace(text, reach.first_retrier())
    if text and (page := hub_address.page_path(text)) is not None:
        return on_hub(page, is_page=True)
    path = local_path(
        text or uri,
        "a folder, a file, a Hub model as ORG/NAME, or an hf://, s3://, gs:// or az:// address",
    )
    if os.path.lexists(path):
        return FolderPlace(path)
    if hub_address.is_bare_name(text):
        try:
            return on_hub(text)
        except Unavailable as error:  # It may well be a mistyped path.
            raise Unavailable(f"There is no folder {text!r}. {error}") from None
    hint = ", or put hf:// before a path on the Hub" if re.match(r"\w[^/]*/[^/]+/.", text) else ""
    raise NotFound(f"There is no file or folder {text or str(path)!r}: check the path{hint}")
