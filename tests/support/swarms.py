"""Listings as the coordinator would keep them, for the pure code that seats readers."""

from weightwire.fabric.swarm import Swarm, seated
from weightwire.protocol.coordinator_pb2 import Holder
from weightwire.settings import LEVELS


def holder(name, load=None, **place):
    return Holder(
        id=name,
        name=name,
        machine=name,
        address=f"{name}:1",
        transports=["tcp"],
        nbytes=1000,
        whole=True,
        load=load,
        place=place,
    )


def reader(name, selector="balanced", serves=True, manifest=b"", **place):
    listing = holder(name, **place)
    listing.whole, listing.manifest = False, manifest
    listing.reading.selector, listing.reading.levels[:] = selector, LEVELS
    if not serves:
        listing.ClearField("transports")
    return listing


class Fleet:
    def __init__(self, *holders):
        self.members = {member.id: member for member in holders}
        self._tickets = 0

    def join(self, newcomer):
        self._tickets += 1
        seat = Swarm(self.members.values()).seat(newcomer, self._tickets)
        self.members[newcomer.id] = seated(newcomer, seat.key, seat.picks)
        for name, picks in seat.moved.items():
            self.repick(name, picks)
        return seat.picks

    def repick(self, name, picks):
        self.members[name] = seated(self.members[name], self.members[name].reading.key, picks)

    def picks(self):
        readers = (member for member in self.members.values() if member.HasField("reading"))
        return {member.id: dict(member.reading.sources) for member in readers}
