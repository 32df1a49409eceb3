"""What readers that start together take from the origin, and from memory.

A part yields the name and the record of each trial in each round.
"""

from dataclasses import replace

from benchmarks.storage.rig import ORIGIN
from benchmarks.swarm.lab import Host

FLEET, HOSTS, RANKS = 16, 4, 4
# Two cores carry about 9 Gbit/s in all, and the fleet's copies add up to a third of that.
ORIGIN_MBIT, PEER_MBIT = 200, 2000
LARGER = 10
BUFFER_BYTES = 256 << 20


def _hosts(count, mbit):
    return [Host(f"replica{n}", f"10.77.0.{n}", mbit) for n in range(1, count + 1)]


def fleet(rig, size, rounds):
    """The origin's total rate is the limit."""
    checkpoint, machines = rig.upload(size), _hosts(FLEET, PEER_MBIT)
    with rig.lab(*machines, origin_host=replace(ORIGIN, mbit=ORIGIN_MBIT)) as lab:
        for _ in range(rounds):
            yield "alone", rig.run_weightwire(lab, checkpoint, machines[:1], transport="tcp")
            yield "together", rig.run_weightwire(lab, checkpoint, machines, transport="tcp")


def hosts(rig, size, rounds):
    """The origin limits each host."""
    checkpoint, machines = rig.upload(size), _hosts(HOSTS, PEER_MBIT)
    with rig.lab(*machines) as lab:
        lab.throttle(ORIGIN, machines, ORIGIN_MBIT)
        for _ in range(rounds):
            yield "alone", rig.run_weightwire(lab, checkpoint, machines[:1], transport="tcp")
            yield "together", rig.run_weightwire(lab, checkpoint, machines, transport="tcp")


def tp(rig, size, rounds):
    """The ranks of one replica, on one host."""
    checkpoint, machine = rig.upload(size), _hosts(1, None)
    with rig.lab(*machine, origin_host=replace(ORIGIN, mbit=PEER_MBIT)) as lab:
        for _ in range(rounds):
            yield "alone", rig.run_weightwire(lab, checkpoint, machine, RANKS)
            yield "together", rig.run_weightwire(lab, checkpoint, machine * RANKS, RANKS)


def memory(rig, size, rounds):
    """No link is shaped, so that bytes arrive as fast as they can."""
    machine = _hosts(1, None)
    # A round of the larger model takes minutes, so it has only one.
    for name, scale, count in (("small", 1, rounds), ("large", LARGER, 1)):
        checkpoint = rig.upload(scale * size)
        with rig.lab(*machine) as lab:
            for ranks in (1, RANKS) * count:
                record = rig.run_weightwire(
                    lab, checkpoint, machine * ranks, ranks, buffer_bytes=BUFFER_BYTES
                )
                yield f"{name}, TP={ranks}", record
