"""The contract of a transport.

Handshakes, requests and digests go over a `Channel` in the same way on every transport. A transport
only opens that channel and moves one window's bytes, and it keeps two rules:

- It never waits longer than the channel's patience without progress.
- Once `receive` has returned or raised, nothing writes to the window any more.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from weightwire.layout.columns import Ints
from weightwire.memory.base import Memory
from weightwire.memory.landing import Landing
from weightwire.memory.window import Window
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.protocol.peer_pb2 import Data, Reply
from weightwire.transport.channel import Channel, LinkError


class Unreadable(LinkError):
    """The holder answers, but its memory does not. It should check whether it still has any."""


class AskAgain(Exception):
    """The reader has started afresh, which the holder must hear of before this read is made."""


class Transport(ABC):
    name: ClassVar[str]
    one_sided: ClassVar[bool]
    """The reader fetches the bytes itself, so a window must stay open after `send`."""
    reaches_devices: ClassVar[bool] = False
    shares_gpu_buffers: ClassVar[bool] = False

    def why_unusable(self) -> str | None:
        """What stops this process from using it at all."""
        return None

    def prepare(self, memory: Memory | None, *, to_relay: bool = False) -> None:  # noqa: B027
        """Do any slow work that serving this memory needs, before a reader waits for it.

        A relay's readers also wait for it to be filled. `None` is host memory that is yet to come.
        """

    def reader_for(self, memory: Memory) -> str:
        """The name by which the holder's side will know whatever fills this memory."""
        return ""

    def expect_reader(self, reader: str, memory: Memory) -> None:  # noqa: B027
        """The holder's side, before each `send`."""

    @abstractmethod
    def lanes(self) -> int:
        """How many channels one pull should use side by side."""

    @abstractmethod
    def dial(self, holder: Holder, patience: float) -> Channel: ...

    @abstractmethod
    def send(self, channel: Channel, data: Data, window: Window) -> None:
        """The holder's side: reply with `data`, and with the window's bytes or their place."""

    @abstractmethod
    def receive(self, channel: Channel, data: Data, landing: Landing) -> str | None:
        """The reader's side: fill each part of the landing with the bytes that `data` announced.

        Returns why they took a slower way than the transport's name promises, if they did.
        """

    def send_with(self, channel: Channel, reply: Reply, runs: Ints) -> None:
        """The holder's side: a reply that these bytes follow on the channel."""
        channel.send(reply, runs)

    def part_with(self, channel: Channel) -> None:  # noqa: B027
        """The reader's side: this pull will read no more over the channel."""

    def revoke(self) -> None:  # noqa: B027
        """A reader was cut off, and its reads must not touch memory that is now free to go."""

    def start_afresh(self, *, serving: bool) -> None:  # noqa: B027
        """Drop all that the holder's or the reader's side keeps of this process's memory."""

    def expect_frees(self) -> None:  # noqa: B027
        """Some memory has just been released to its owner, who may be about to free it."""

    def ports_in_use(self) -> set[str]:
        """The RDMA ports that it has chosen."""
        return set()

    def close(self) -> None:  # noqa: B027
        pass


def remote_runs(data: Data, window: Window) -> Ints:
    """Where a one-sided read finds each of the window's runs in the holder."""
    if len(data.runs) == window.runs.nbytes:
        runs = np.frombuffer(data.runs, dtype=np.int64).reshape(-1, 2)
        if runs[:, 1].tobytes() == window.runs[:, 1].tobytes():
            return runs
    raise LinkError("it offered other lengths than were asked for", lasting=True)
