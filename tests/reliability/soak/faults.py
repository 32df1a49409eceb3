"""The faults, dealt from a shuffled deck, and mostly aimed at whoever a pull depends on."""

import asyncio
import random
import signal
import time
from contextlib import asynccontextmanager, suppress

from tests.reliability.soak.fleet import Killed
from tests.reliability.soak.history import DIRECTORY, LEASE, SLACK, TIMEOUT, Fault
from tests.reliability.soak.weights import FILES

# Those of the directory are few, as each can stop the whole fleet for seconds.
DECK = {
    "kill a reader": 20,
    "kill a trainer": 4,
    "kill a coordinator": 1,
    "kill Valkey": 1,
    "pause a client": 24,
    "pause a client past every deadline": 1,
    "pause a coordinator": 1,
    "pause Valkey": 1,
    "cut off a client in silence": 16,
    "reset a client's connections": 16,
    "cut off a coordinator": 1,
    "cut off Valkey": 1,
    "flip a bit of tensors on the wire": 20,
    "flip a bit of a message on the wire": 24,
    "spoil a holder's memory": 16,
    "spoil a holder's files": 8,
}
_PULLS_PER_FAULT = 9
_LONGEST_CALM = 2.0
_FROZEN_SECONDS = 2 * TIMEOUT + SLACK + 2
_CLIENT_SETTLES = 1.0  # To dial a coordinator again, and to be listed again.
_DIRECTORY_SETTLES = 3.25 + LEASE / 2  # To give up on a coordinator, and for a heartbeat.


class Faults:
    def __init__(self, fleet, kinds):
        self._fleet, self._history, self._switch = fleet, fleet.history, fleet.switch
        self._chance = random.Random(f"{fleet.seed} faults")
        self._kinds, self._deck = kinds, []
        self._directory = asyncio.Lock()  # It suffers one at a time.
        self._strikes = {
            "kill a reader": lambda *a: self._kill(*a, fleet.readers),
            "kill a trainer": lambda *a: self._kill(*a, fleet.trainers),
            "kill a coordinator": self._kill_coordinator,
            "kill Valkey": self._kill_valkey,
            "pause a client": self._pause,
            "pause a client past every deadline": lambda *a: self._pause(*a, _FROZEN_SECONDS),
            "pause a coordinator": self._pause_coordinator,
            "pause Valkey": self._pause_valkey,
            "cut off a client in silence": lambda *a: self._cut_off(*a, fleet.switch.hold),
            "reset a client's connections": lambda *a: self._cut_off(*a, fleet.switch.break_off),
            "cut off a coordinator": lambda *a: self._cut_off_directory(*a, fleet.coordinators),
            "cut off Valkey": lambda *a: self._cut_off_directory(*a, []),
            "flip a bit of tensors on the wire": lambda *a: self._garble(*a, in_bulk=True),
            "flip a bit of a message on the wire": lambda *a: self._garble(*a, in_bulk=False),
            "spoil a holder's memory": lambda *a: self._spoil(*a, of_files=False),
            "spoil a holder's files": lambda *a: self._spoil(*a, of_files=True),
        }

    async def run(self, is_over):
        """Returns with everything mended."""
        self._is_over, counts = is_over, self._history.counts
        async with asyncio.TaskGroup() as strikes:
            while not is_over():
                due = counts["pulls"] + _PULLS_PER_FAULT
                await self._until(lambda due=due: counts["pulls"] >= due, _LONGEST_CALM)
                await asyncio.sleep(self._chance.uniform(0, 0.02))
                await self._until(lambda: any(r.pulling for r in self._fleet.readers), 0.2)
                kind, chance = self._deal(), random.Random(self._chance.random())
                strikes.create_task(self._strikes[kind](kind, chance))

    def _deal(self):
        """One of each kind comes first, so that a short run has them all."""
        if not self._deck:
            rest = [kind for kind in self._kinds for _ in range(DECK[kind] - 1)]
            self._chance.shuffle(rest)
            early = rest[: 2 * len(self._kinds)] + list(self._kinds)
            self._chance.shuffle(early)
            self._deck = rest[2 * len(self._kinds) :] + early
        return self._deck.pop()

    async def _until(self, condition, seconds):
        deadline = time.monotonic() + seconds
        while not (condition() or self._is_over()) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def _last(self, seconds):
        await self._until(lambda: False, seconds)

    def _victim(self, chance, members):
        read = {reader.pulling for reader in self._fleet.readers}
        free = [member for member in members if member.is_up and not member.is_afflicted]
        busy = [m for m in free if m.pulling or any(h.version in read for h in m.held.values())]
        return chance.choice(busy or free or [None])

    @asynccontextmanager
    async def _afflicting(self, member, kind, **effects):
        member.is_afflicted = True
        fault = self._history.begin(Fault(kind, (member.slot,), **effects))
        yield fault
        fault.end()
        member.is_afflicted = False

    @asynccontextmanager
    async def _afflicting_directory(self, kind):
        async with self._directory:
            fault = Fault(kind, (DIRECTORY,), delays=True, settles=_DIRECTORY_SETTLES)
            self._history.begin(fault)
            yield
            fault.end()

    async def _kill(self, kind, chance, members):
        if member := self._victim(chance, [m for m in members if not m.role.is_elder]):
            async with self._afflicting(member, kind) as fault:
                fault.met_a_pull = bool(member.pulling)
                member.kill()
                await self._last(chance.uniform(0, 0.2))
                await member.start()

    async def _pause(self, kind, chance, seconds=None):
        if member := self._victim(chance, self._fleet.trainers + self._fleet.readers):
            effects = {"stops": True, "delays": True, "settles": _CLIENT_SETTLES}
            async with self._afflicting(member, kind, **effects):
                await self._stop(member.signal, seconds or _a_while(chance))

    async def _cut_off(self, kind, chance, cut):
        if member := self._victim(chance, self._fleet.trainers + self._fleet.readers):
            async with self._afflicting(member, kind, delays=True, settles=_CLIENT_SETTLES):
                cut(member.slot)
                await self._last(_a_while(chance))
                self._switch.mend(member.slot)

    async def _kill_coordinator(self, kind, chance):
        async with self._afflicting_directory(kind):
            member = next(each for each in self._fleet.coordinators if not each.role.is_elder)
            member.kill()
            await self._last(_a_while(chance))
            await member.start()

    async def _kill_valkey(self, kind, chance):
        """It comes back empty."""
        async with self._afflicting_directory(kind):
            await asyncio.to_thread(self._fleet.valkey.restart)

    async def _pause_coordinator(self, kind, chance):
        async with self._afflicting_directory(kind):
            await self._stop(chance.choice(self._fleet.coordinators).signal, _an_outage(chance))

    async def _pause_valkey(self, kind, chance):
        async with self._afflicting_directory(kind):
            await self._stop(self._fleet.valkey.program.process.send_signal, _an_outage(chance))

    async def _cut_off_directory(self, kind, chance, coordinators):
        slot = chance.choice(coordinators).slot if coordinators else "valkey"
        async with self._afflicting_directory(kind):
            chance.choice([self._switch.hold, self._switch.break_off])(slot)
            await self._last(_an_outage(chance))
            self._switch.mend(slot)

    async def _stop(self, send_signal, seconds):
        send_signal(signal.SIGSTOP)
        await self._last(seconds)
        send_signal(signal.SIGCONT)

    async def _garble(self, kind, chance, *, in_bulk):
        def note(ends, is_to_a_greeting):
            self._history.begin(Fault(kind, ends, is_to_a_greeting=is_to_a_greeting)).end()

        self._switch.garble(chance, note, in_bulk=in_bulk)

    async def _spoil(self, kind, chance, *, of_files):
        read = {reader.pulling for reader in self._fleet.readers}
        intact = [
            held
            for member in self._fleet.members
            for held in member.held.values()
            if held.is_live and (held.key == FILES) == of_files and not member.is_afflicted
        ]
        if intact:
            held = chance.choice([each for each in intact if each.version in read] or intact)
            held.end()
            with suppress(Killed):
                await held.member.call("spoil", held.key, chance.random())
                held.spoiled_by = Fault(kind, (held.member.slot,), is_to_a_holding=True)
                self._history.begin(held.spoiled_by).end()


def _a_while(chance):
    """Below `stall_timeout` or above it, and now and then above the lease."""
    return chance.uniform(0.05, 0.9) if chance.random() < 0.92 else 1.25 * LEASE


def _an_outage(chance):
    """Now and then so long that the coordinators stop trusting their copies of the store."""
    return chance.uniform(0.1, 1) if chance.random() < 0.75 else 3.5
