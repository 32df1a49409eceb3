"""The two measurements: holders that heartbeat, and readers that arrive at once."""

import asyncio
import random
import sys
import uuid
from collections import Counter
from graphlib import TopologicalSorter

from benchmarks.coordinator.fleet import Client, Fleet
from weightwire.fabric.swarm import FEEDS, may_read

_HELD = "held"
_ROUNDS = 5  # Of the burst at one source. The other is the first for its version, so it is one.
_SETTLE_SECONDS = 6  # For the coordinator to set the pace of the heartbeats.


async def measure(rig, holders, readers, seconds):
    """The readers come first to one source, and then to the version that all the holders have."""
    fleet, bursts, steady = Fleet(rig.address), [], []
    for count in readers:
        rounds = []
        for _ in range(_ROUNDS):
            await (source := Client(fleet, 0)).hold(model := uuid.uuid4().hex)
            rounds.append(await _burst(rig, fleet, model, count, 1))
            source.fall_silent()
        rounds.sort(key=lambda each: each["seconds"])
        bursts.append(rounds[_ROUNDS // 2] | {"rounds": [each["seconds"] for each in rounds]})
    for count in holders:
        await fleet.grow(_HELD, count)
        steady.append(await _steady(rig, fleet, seconds, times_a_death=count == holders[-1]))
    for count in readers if holders else ():
        bursts.append(await _burst(rig, fleet, _HELD, count, holders[-1]))
    await fleet.close()
    return {"holders": steady, "readers": bursts}


async def _steady(rig, fleet, seconds, *, times_a_death):
    death = asyncio.create_task(fleet.time_a_death()) if times_a_death else None
    await asyncio.sleep(_SETTLE_SECONDS)
    before = rig.spent(await asyncio.to_thread(rig.api_requests))
    calls = fleet.calls.total()
    await asyncio.sleep(seconds)
    if death:  # So that a whole lease passes in which a live holder could be dropped.
        await death
    after, calls = rig.spent(), fleet.calls.total() - calls
    spent = after._replace(api_requests=await asyncio.to_thread(rig.api_requests)).since(before)
    await fleet.require_health(_HELD)
    return _noted(
        holders=len(fleet.holders),
        calls_a_second=calls / spent.seconds,
        cores=spent.cpu / spent.seconds,
        store_cores=spent.store_cpu / spent.seconds,
        api_requests_a_second=spent.api_requests / spent.seconds,
        dead_seconds=death and death.result(),
    )


async def _burst(rig, fleet, model, count, holders):
    """The readers fill racks of their own, and arrive in no order. Connecting is in the time."""
    hosts = random.Random(count).sample(range(holders, holders + count), count)
    readers = [Client(fleet, host) for host in hosts]
    before = rig.spent(await asyncio.to_thread(rig.api_requests))
    calls = fleet.calls.total()
    await asyncio.gather(*(reader.read(model) for reader in readers))
    after, calls = rig.spent(), fleet.calls.total() - calls
    spent = after._replace(api_requests=await asyncio.to_thread(rig.api_requests)).since(before)
    version = await fleet.listed(model)
    await fleet.require_health(_HELD)
    for reader in readers:
        reader.fall_silent()
    await asyncio.gather(*(reader.leave(model) for reader in readers))
    if len(version.readers) != count:
        raise SystemExit(
            f"Only {len(version.readers)} of {count} readers are listed after {spent.seconds:.1f} s"
        )
    figures = {"seconds": spent.seconds, "cpu": spent.cpu, "api_requests": spent.api_requests}
    return _noted(readers=count, holders=holders, calls=calls, **figures, **shape_of(version))


def shape_of(version):
    members = {member.id: member for member in (*version.holders, *version.readers)}
    picks = {reader.id: dict(reader.reading.sources) for reader in version.readers}
    for name, sources in picks.items():
        is_allowed = all(may_read(members[name], members[source]) for source in sources)
        if not is_allowed or sum(sources.values()) != FEEDS:
            raise SystemExit(f"A reader has the wrong sources: {members[name]}")
    depths = {}
    for name in TopologicalSorter(picks).static_order():  # Raises on a cycle.
        depths[name] = max((depths[source] + 1 for source in picks.get(name, ())), default=0)
    feeds = Counter()
    for sources in picks.values():
        feeds.update(sources)
    return {"depth": max(depths.values()), "most_feeds": max(feeds.values())}


def _noted(**figures):
    shown = (f"{name} {value:.4g}" for name, value in figures.items() if value is not None)
    print(", ".join(shown), file=sys.stderr, flush=True)
    return figures
