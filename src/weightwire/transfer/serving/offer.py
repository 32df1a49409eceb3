"""An offer: the bytes that one holding serves, and the pulls that are using them."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from weightwire.fabric.bypass import COMPLETE
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory
from weightwire.memory.digests import Digests
from weightwire.protocol.coordinator_pb2 import Claim, Holder, Rank, Record
from weightwire.protocol.peer_pb2 import Mark, Open, Progress
from weightwire.transfer.serving.relay import Relay
from weightwire.transport.channel import Channel, LinkError

if TYPE_CHECKING:
    from weightwire.transfer.deltas.patches import Patches

_LONGEST_TOUCH_SECONDS = 5.0  # One piece takes milliseconds, unless a device has hung.


class Annex(Protocol):
    """Another way to read an offer's memory, which must end with the offer."""

    @property
    def readers(self) -> int: ...

    def withdraw(self) -> None:
        """Admit nobody more."""

    def wait_for_readers(self, timeout: float) -> None: ...

    def cut_off(self) -> None:
        """Afterwards nobody can read the memory through it."""


class Provenance(NamedTuple):
    """What `save` needs to know of the moment of `publish`."""

    config: str = ""
    tombstone: bytes | None = None  # The archive's for this name, if it answered.
    attempts: tuple[int, int] = (0, 0)  # The first and last publish of these bytes by this rank.


@dataclass(eq=False)
class Offer:
    record: Record
    catalog: Manifest | None  # A rank knows only its own part.
    memory: Memory
    digests: Digests  # Of the kind that the memory's placement names.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    relay: Relay | None = None  # For one that is, or was, filled by a pull.
    rank: Rank | None = None  # For one of several publishers.
    whole: bool = True  # It has every tensor of the version.
    transports: tuple[str, ...] = ()
    listing: Holder | None = None  # Once it is complete.
    admitting: bool = True
    lost_name: bool = False  # It was retired, or stands for other bytes now.
    spoiled: str = ""  # What was found to have happened to its bytes.
    patches: "Patches | None" = None
    provenance: Provenance = field(default_factory=Provenance)
    on_release: Callable[[], None] = lambda: None
    _annexes: list[Annex] = field(default_factory=list)
    _pulls: dict[Channel, Open] = field(default_factory=dict)
    _touches: int = 0
    _is_cut_off: bool = False
    _changed: threading.Condition = field(default_factory=threading.Condition)

    @property
    def claim(self) -> Claim:
        record = self.record
        rank = None if record.stamp else self.rank
        return Claim(name=record.name, holder_id=self.id, stamp=record.stamp, rank=rank)

    @property
    def content(self) -> str:
        """What a reader must ask for."""
        return self.record.content if self.rank is None else self.rank.content

    @property
    def pulls(self) -> int:
        with self._changed:
            own = len({pull.pull_id for pull in self._pulls.values()})
        return own + sum(annex.readers for annex in self._annexes)

    def listed_with(self, load: float | None) -> Holder:
        holder = Holder(load=load, rank=self.rank)
        holder.MergeFrom(self.listing or Holder())
        return holder

    def progress(self) -> Progress:
        if self.relay is None:
            return Progress(line=[Mark(holder_id=self.id, front_bytes=COMPLETE)])
        return self.relay.progress()

    def admit(self, channel: Channel, request: Open) -> bool:
        """A pull that is under way may add channels even once new ones are refused."""
        with self._changed:
            known = (pull.pull_id for pull in self._pulls.values())
            if admitted := self.admitting or request.pull_id in known:
                self._pulls[channel] = request
                if self.relay is not None:
                    self.relay.followed = True
            return admitted

    @contextmanager
    def touching(self) -> Iterator[None]:
        """Around a read of its memory by this process, which would crash if that were freed."""
        with self._changed:
            if self._is_cut_off:
                raise LinkError("it was cut off")
            self._touches += 1
        try:
            yield
        finally:
            with self._changed:
                self._touches -= 1
                self._changed.notify_all()

    def annex(self, annex: Annex) -> bool:
        with self._changed:
            if self.admitting:
                self._annexes = [*self._annexes, annex]
            return self.admitting

    def take_patches(self) -> "Patches | None":
        with self._changed:
            patches, self.patches = self.patches, None
            return patches

    def withdraw_annexes(self) -> None:
        for annex in self._annexes:
            annex.withdraw()

    def leave(self, channel: Channel) -> None:
        with self._changed:
            self._pulls.pop(channel, None)
            self._changed.notify_all()

    def wait_for_pulls(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._changed:
            self._changed.wait_for(lambda: not self._pulls, timeout)
        for annex in self._annexes:
            annex.wait_for_readers(deadline - time.monotonic())

    def cut_off(self) -> set[str]:
        """End the pulls that remain, and return the transports that they were using."""
        with self._changed:
            self.admitting, self._is_cut_off = False, True
            remaining, self._pulls = self._pulls, {}
            for channel in remaining:
                channel.abort()
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._touches, _LONGEST_TOUCH_SECONDS)
            annexes, self._annexes = self._annexes, []
        for annex in annexes:
            annex.cut_off()
        return {pull.transport for pull in remaining.values()}
