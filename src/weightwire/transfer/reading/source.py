"""The contract of a source: a holder or an origin that one pull has opened."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from weightwire.layout.columns import Bools, Ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.slices import Selection
from weightwire.memory.digests import Digests
from weightwire.memory.window import Window
from weightwire.protocol.peer_pb2 import Progress
from weightwire.transport.channel import LinkError


class NotYet(Exception):
    """The source is well, but cannot send those bytes now. Nothing was written."""


class OutOfReach(Exception):
    """A source that `reaches_devices` cannot reach this window. It has stopped writing to it."""


class Stuck(LinkError):
    """The holder itself is the trouble, so another transport would do no better."""


class Garbled(LinkError):
    """Bytes failed their check, though the holder's copy is intact."""


class Share(NamedTuple):
    """The parcels that a source is to supply, where that is not all that it has."""

    parcels: Ints
    costs: Ints  # The bytes that it must read for each.
    max_bytes: int  # In one piece.


class Base(NamedTuple):
    """What the destination has now, for each block or slice that is asked for."""

    digests: Callable[[], Digests]  # Of the source's kind.
    content: str
    proven: Bools  # Those that are known to have the bytes of that content id.


class Answer(NamedTuple):
    patches: list[bytes | None]  # `None` for one that must be read whole.
    digests: Digests | None  # Of the results. With none, it patches only what was proven.
    nbytes: int  # What it took on the wire.


class PatchSource(Protocol):
    has_patches: bool
    knows_misses: bool  # It looks at the `Base`, so asking in vain costs nothing on the wire.

    @property
    def densest(self) -> float:
        """The share of a block that may have changed, for a patch to pay. 0 if none does."""

    def patches(self, selection: Selection, base: Base) -> Answer:
        """Raises as `read` does."""


class Source(Protocol):
    """Several threads read from it at once. Every failure of its own is a `LinkError`."""

    id: str
    name: str
    address: str
    transport: str
    manifest: Manifest
    digest_kind: str
    lanes: int
    max_piece_bytes: int
    takes_long_pieces: bool
    gpu_piece_bytes: int  # The longest piece of whole blocks from its GPU to one here, or 0.
    portion_bytes: int  # How much of a buffer one of its pieces takes. 0 is all.
    reaches_devices: bool
    latency: float  # The shortest round trip seen, in seconds.
    progress: Progress  # What it last said of its own pull.

    @property
    def patching(self) -> PatchSource | None:
        """Its way to deltas, if it has one."""

    def read(self, selection: Selection, window: Window, writing: Callable[[], None]) -> Digests:
        """Put checked bytes into the window's tensors, calling `writing` first. Returns digests."""

    def await_bytes(self, selection: Selection) -> None:
        """Wait briefly for what `read` would wait for. Raises `NotYet` as it does."""

    def digests(self, selection: Selection, kind: str) -> Digests:
        """What `read` would return, if its digests were of this kind."""

    def abort(self) -> None:
        """Make the reads under way fail soon."""

    def close(self) -> None: ...
