"""A link's byte counters, and the share of its rate that two readings of them show."""

from typing import NamedTuple


class Counters(NamedTuple):
    source: str
    bytes_per_second: float
    sent: int
    received: int
    read_at: float
    saturated: bool = False


def at_ceiling(*counts: int) -> bool:
    """InfiniBand counters, of 32 or 64 bits, stop at their largest value and do not wrap."""
    return any(count in (2**32 - 1, 2**64 - 1) for count in counts)


def share_between(before: Counters, after: Counters) -> float | None:
    if (before.source, before.bytes_per_second) != (after.source, after.bytes_per_second):
        return None
    moved = (after.sent - before.sent, after.received - before.received)
    capacity = (after.read_at - before.read_at) * after.bytes_per_second
    if before.saturated or after.saturated or min(moved) < 0 or capacity <= 0:
        return None
    return min(max(moved) / capacity, 1.0)
