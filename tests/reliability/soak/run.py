"""One soak, from the fleet's start to the verdict."""

import asyncio
import signal
import sys
import tempfile
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

from tests.reliability.soak import growth
from tests.reliability.soak.faults import DECK, Faults
from tests.reliability.soak.fleet import FEWEST_PULLS_AT_ONCE, Fleet
from tests.reliability.soak.history import LATE, MACHINE, Fault, History, Outcome, Violation
from tests.reliability.soak.work import Work
from tests.support.cluster import run_valkey

_WARM_SHARE = 1 / 3  # Growth counts from here, when pools and caches have filled.
_TICK_SECONDS = 0.5
_FAIR_WAIT = 8  # For a core, as a multiple of the time on it. The fleet alone causes less.
_REPORT_SECONDS = 30
_STANDSTILL_SECONDS = 60
_FEWEST_PULLS = 50  # So that a short run on a busy machine still proves something.


@dataclass
class Goal:
    """It is reached at both counts, or after `seconds` if that is given."""

    pulls: int
    faults: int
    seconds: float | None = None

    def share_done(self, history):
        if self.seconds:
            pulls = history.counts["had live sources"] / _FEWEST_PULLS
            return min((time.monotonic() - history.began) / self.seconds, pulls)
        pulls = history.counts["succeeded"] / self.pulls
        return min(pulls, len(history.faults) / self.faults) if self.faults else pulls


@dataclass
class Result:
    history: History = field(default_factory=History)
    growth: dict = field(default_factory=dict)
    violations: list = field(default_factory=list)
    seconds: float = 0


def soak(seed, goal, kinds=tuple(DECK), bug=None):
    """Stops at the first violation."""
    result = Result()
    with tempfile.TemporaryDirectory(prefix="soak-") as folder, run_valkey() as valkey:
        fleet = Fleet(seed, bug, Path(folder), valkey, result.history)
        try:
            asyncio.run(_soak(fleet, goal, kinds, result))
        except* Violation as group:
            result.violations = list(_leaves(group))
    result.seconds = time.monotonic() - result.history.began
    return result


async def _soak(fleet, goal, kinds, result):
    async with aclosing(fleet), asyncio.TaskGroup() as background:
        await fleet.start()
        fleet.history.began = time.monotonic()
        watch = background.create_task(_watch(fleet))
        work, faults = Work(fleet), Faults(fleet, kinds)

        async def run_until(share):
            def is_over():
                return goal.share_done(fleet.history) >= share

            async with asyncio.TaskGroup() as group:
                for loop in [*work.loops(is_over), faults.run(is_over)]:
                    group.create_task(loop)

        await run_until(_WARM_SHARE)
        before = await growth.at_rest(fleet)
        await run_until(1)
        result.growth = await growth.since(fleet, before)
        if goal.faults:
            fleet.history.require_every_kind_of_pull()
        watch.cancel()


async def _watch(fleet):
    """For calls that never return, for deaths, and for a machine too busy to be fair."""
    history, counts = fleet.history, fleet.history.counts
    reported = moved = time.monotonic()
    succeeded = 0
    while True:
        now = await _tick(fleet)
        for member in fleet.members:
            member.require_alive()
            if member.call_under_way:
                await _judge_open_call(history, member, now)
        if counts["succeeded"] > succeeded:
            succeeded, moved = counts["succeeded"], now
        elif now - moved > _STANDSTILL_SECONDS:
            raise history.violation(LATE, "no pull succeeds any more", Outcome(moved, now))
        if now - reported > _REPORT_SECONDS:
            reported, seconds = now, now - history.began
            tally = f"{succeeded:,} pulls, {len(history.faults):,} faults"
            print(f"After {seconds:.0f} s: {tally}", file=sys.stderr)


async def _tick(fleet):
    """On a machine that gives the fleet too little, part of the time that passes does not count.

    Fewer readers then pull at once, or they would all take each other for dead.
    """
    began, before = time.monotonic(), {each.name: each.processor_times() for each in fleet.members}
    await asyncio.sleep(_TICK_SECONDS)
    now, ran, waited = time.monotonic(), 0, 0
    for member in fleet.members:
        if (first := before.get(member.name)) and (last := member.processor_times()):
            ran, waited = ran + last[0] - first[0], waited + last[1] - first[1]
    fair = min(now - began, 2 * _TICK_SECONDS) * min(_FAIR_WAIT * ran / waited if waited else 1, 1)
    is_starved = began + fair < now - 0.01
    wanted = fleet.pulls_at_once + (-2 if is_starved else 1)
    fleet.pulls_at_once = min(max(wanted, FEWEST_PULLS_AT_ONCE), len(fleet.readers))
    if is_starved:
        fleet.history.begin(Fault("starved", (MACHINE,), began=began + fair, ended=now))
        fleet.history.counts["starved"] += now - began - fair
    return now


async def _judge_open_call(history, member, now):
    verb, timeout, began = member.call_under_way
    try:
        history.judge_wait(member, verb, timeout, Outcome(began, now))
    except Violation as late:
        member.signal(signal.SIGUSR1)  # It writes out where its threads are.
        await asyncio.sleep(0.5)
        late.add_note(member.last_words())
        raise


def _leaves(error):
    if isinstance(error, ExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error
