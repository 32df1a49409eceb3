"""An offer: the bytes that one holding serves, and the pulls that are using them."""

import threading
import uuid
from dataclasses import dataclass, field

from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory
from weightwire.memory.digests import Digests
from weightwire.protocol.coordinator_pb2 import Claim, Record
from weightwire.transport.channel import Channel


@dataclass(eq=False)
class Offer:
    record: Record
    catalog: Manifest
    memory: Memory
    digests: Digests  # Of the kind that the memory's placement names.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    transports: tuple[str, ...] = ()
    admitting: bool = True
    _pulls: dict[Channel, bytes] = field(default_factory=dict)
    _changed: threading.Condition = field(default_factory=threading.Condition)

    @property
    def claim(self) -> Claim:
        return Claim(name=self.record.name, holder_id=self.id, stamp=self.record.stamp)

    def admit(self, channel: Channel, pull_id: bytes) -> bool:
        """A pull that is under way may add channels even after the doors have closed."""
        with self._changed:
            if admitted := self.admitting or pull_id in self._pulls.values():
                self._pulls[channel] = pull_id
            return admitted

    def leave(self, channel: Channel) -> None:
        with self._changed:
            del self._pulls[channel]
            self._changed.notify_all()

    def drain(self, timeout: float) -> None:
        """Wait for the pulls under way, and cut off those that outlast `timeout`."""
        with self._changed:
            self.admitting = False
            try:
                self._changed.wait_for(lambda: not self._pulls, timeout)
            finally:
                for channel in self._pulls:
                    channel.abort()
                    self._pulls[channel] = b"cut off"
