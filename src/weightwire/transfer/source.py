"""The contract of a source: a holder or a checkpoint that one pull has opened."""

from collections.abc import Callable
from typing import Protocol

from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Selection
from weightwire.memory.digests import Digests
from weightwire.memory.window import Window


class Source(Protocol):
    """Several threads read from it at once. Every failure of its own is a `LinkError`."""

    address: str
    transport: str
    manifest: Manifest
    catalog: Manifest
    digest_kind: str
    lanes: int
    max_piece_bytes: int
    reaches_devices: bool

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        """Put checked bytes into the window's tensors, calling `writing` first. Returns digests."""

    def digests(self, selection: Selection) -> Digests:
        """What `read` would return."""

    def abort(self) -> None:
        """Make the reads under way fail soon."""

    def close(self) -> None: ...
