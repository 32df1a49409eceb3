"""Holders and readers that exist only as listings, for fleets too large to run."""

import random

from weightwire.protocol import coordinator_pb2 as pb
from weightwire.settings import LEVELS

NBYTES = 16 * 10**9


def listing(name, rack="", **fields):
    place = {"rack": rack, "host": name} if rack else {}
    usual = {"address": "127.0.0.1:9", "transports": ["tcp"], "nbytes": NBYTES, "place": place}
    return pb.Holder(id=name, name=name, machine=name, **usual | fields)


def record(model, version="1", variant="", **fields):
    name = pb.Name(model=model, version=version, variant=variant)
    return pb.Record(name=name, **{"content": "xxh3:0", "nbytes": NBYTES} | fields)


def announce(directory, record, holder):
    return directory.announce(pb.AnnounceRequest(record=record, holder=holder))


def join(directory, record, reader, done=0, sources=None, key=()):
    """With a key, it keeps the sources that it names. Without, the directory seats it."""
    reader.reading.CopyFrom(
        pb.Reading(
            content=record.content,
            verified_bytes=done,
            selector="balanced",
            levels=LEVELS,
            sources=sources,
            key=key,
        )
    )
    return directory.join(pb.JoinRequest(name=record.name, reader=reader))


def add_holders(directory, record, count, per_rack=40):
    chance = random.Random(count)
    for number in range(count):
        rack, load = f"r{number // per_rack}", chance.betavariate(1.5, 2.5)
        announce(directory, record, listing(f"holder-{number}", rack, whole=True, load=load))


def add_readers(directory, record, count, per_rack=40):
    """A chain in each rack, which starts from the middle of an earlier rack's, or from a holder."""
    for number in range(count):
        rack, at = divmod(number, per_rack)
        above = number - 1 if at else (rack - 1) // 2 * per_rack + per_rack // 2
        source = f"reader-{above}" if number else "holder-0"
        done = int(NBYTES * (0.8 - 0.6 * number / count))
        reader = listing(f"reader-{number}", f"r{rack}")
        join(directory, record, reader, done, {source: 4}, [number + 1])
