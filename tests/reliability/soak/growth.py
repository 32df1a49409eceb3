"""Whether the processes that are never killed have grown, between two moments of rest."""

import asyncio
import time

from tests.reliability.soak.history import Violation

MEMORY, DESCRIPTORS, THREADS = "more memory", "more descriptors", "more threads"
# gRPC's pool of threads breathes, and caches fill. A coordinator has views of its last 256
# versions, records for 15 leases, and for 30 days each version's place in the order.
ALLOWED = {
    "KiB": (MEMORY, 16 << 10),
    "objects": (MEMORY, 50_000),
    "a coordinator's objects": (MEMORY, 120_000),
    "descriptors": (DESCRIPTORS, 4),
    "threads": (THREADS, 4),
}
_SETTLING_SECONDS = 8.0
_VALKEY_POOL = 24  # For 16 writes at once, and the upkeep.


async def at_rest(fleet):
    for member in fleet.members:
        member.let_go()
    await asyncio.gather(*(member.call("rest") for member in fleet.members))
    await asyncio.sleep(1)
    return await _usage(fleet)


async def since(fleet, before):
    """The most that any has grown. Threads get some time to end, since a leak would stay."""
    now, deadline = await at_rest(fleet), time.monotonic() + _SETTLING_SECONDS
    while excess := [
        Violation(ALLOWED[what][0], f"{slot} went from {before[slot][what]:,} to {count:,} {what}")
        for slot, usage in now.items()
        for what, count in usage.items()
        if count - before[slot][what] > ALLOWED[what][1]
    ]:
        if time.monotonic() > deadline:
            raise ExceptionGroup("growth", excess)
        await asyncio.sleep(0.5)
        now = await _usage(fleet)
    return {
        what: max(now[slot][what] - before[slot][what] for slot in now if what in now[slot])
        for what in ALLOWED
    }


async def _usage(fleet):
    elders = [member for member in fleet.members if member.role.is_elder]
    outcomes = await asyncio.gather(*(member.call("measure") for member in elders))
    usages = {member.slot: each.usage for member, each in zip(elders, outcomes, strict=True)}
    for slot, usage in usages.items():  # Who is using which coordinator is a matter of chance.
        for other, count in fleet.switch.connections_of(slot).items():
            usage["descriptors"] -= min(count, _VALKEY_POOL if other == "valkey" else 1)
    return usages
