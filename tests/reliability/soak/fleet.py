"""The processes: who they are, starting and ending them, and calling into them."""

import asyncio
import multiprocessing
import secrets
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.reliability.soak import weights
from tests.reliability.soak.history import CRASH, LEASE, TIMEOUT, Outcome, Violation
from tests.reliability.soak.switch import Switch
from tests.support.forks import ForkedWorker
from tests.support.waiting import free_port
from weightwire import Unavailable

FEWEST_PULLS_AT_ONCE = 2

_SERVANTS = "tests.reliability.soak.servants"
_CLIENTS = {"timeout": TIMEOUT, "stall_timeout": 0.5, "dial_timeout": 0.5, "dial_backoff": 0.05}
_CLIENTS |= {"buffer_bytes": "8MiB", "host": "127.0.0.1"}
_CLIENTS |= {"max_upload_rate": "150MB"}  # So that deltas pay, and pulls last long enough to hit.
_PRELOADED = ["weightwire.client", "weightwire.coordinator.stores.redis", "tests.support.forks"]
_PRELOADED += [f"weightwire.memory.{name}" for name in ("tensors", "casting", "fresh", "slots")]
_PRELOADED += ["grpc._channel", "grpc._server", "numpy.ma"]
multiprocessing.set_forkserver_preload([_SERVANTS, *_PRELOADED])


@dataclass(frozen=True)
class Role:
    servant: str
    is_elder: bool = False  # It is never killed, so that its growth can be measured.
    transport: str = "auto"
    layout: str = ""
    staged: bool = False
    model: str = ""
    ranks: int = 0

    def supplies(self, reader):
        return self.layout in ("whole", "transposed", "new", reader.layout)


ROLES = [
    Role("Coordinator", is_elder=True),
    Role("Coordinator"),
    Role("Trainer", model="whole", ranks=1),
    Role("Trainer", model="delta", ranks=1, is_elder=True),
    Role("Trainer", model="ranks", ranks=3, is_elder=True),
    Role("Trainer", model="ranks", ranks=3),
    Role("Trainer", model="ranks", ranks=3),
    Role("Reader", layout="whole", transport="tcp", is_elder=True),
    Role("Reader", layout="whole", transport="tcp"),
    Role("Reader", layout="whole", transport="tcp", staged=True),
    Role("Reader", layout="whole"),
    Role("Reader", layout="columns", transport="tcp", staged=True, is_elder=True),
    Role("Reader", layout="columns", transport="tcp"),
    Role("Reader", layout="rows", transport="local"),
    Role("Reader", layout="transposed"),
    Role("Reader", layout="cast", transport="tcp"),
    Role("Reader", layout="new", is_elder=True),
    Role("Reader", layout="stream", transport="tcp", is_elder=True),
]


class Killed(Exception):
    """By the soak."""


class Member:
    """A place in the fleet, which one process after another fills at the same port."""

    def __init__(self, fleet, slot, role):
        self.slot, self.role, self.port = slot, role, free_port()
        self.lives, self.is_up, self.is_afflicted = 0, False, False
        self.call_under_way = None  # The verb, its timeout, and when it began.
        self.pulling = None  # The model and the step.
        self.held, self.tried = {}, {}
        self.log = fleet.folder / f"{slot}.log"
        self._fleet, self._turn, self._worker, self._is_killed = fleet, asyncio.Lock(), None, False

    @property
    def name(self):
        return f"{self.slot}.{self.lives}"

    async def start(self):
        fleet, role = self._fleet, self.role
        async with self._turn:
            self.close()
            self._worker, self._is_killed = ForkedWorker(f"{_SERVANTS}:{role.servant}"), False
            self.lives += 1
        await self.call("prepare", fleet.seed, str(self.log), fleet.bug)
        if role.servant == "Coordinator":
            settings = {"store": self.way_out, "lease": LEASE, "token": fleet.token}
            while (await self.call("start", f"127.0.0.1:{self.port}", settings)).error:
                await asyncio.sleep(0.1)  # Valkey has yet to come back.
        else:
            settings = {"server": self.way_out, "token": fleet.token, "transport": role.transport}
            settings |= _CLIENTS | {"name": self.name, "port": self.port}
            await self.call("start", fleet.switch.port, self.slot, [*fleet.switch.slots], settings)
        if role.layout:
            folders = str(fleet.folder / "origins"), str(fleet.folder / self.slot)
            await self.call("furnish", role.layout, role.staged, *folders)
        self.is_up = True

    async def call(self, verb, *arguments, deadline=None):
        """`deadline` is the timeout of the product's call that it makes."""
        life, history = self.lives, self._fleet.history
        async with self._turn:
            if self._is_killed or life != self.lives:
                raise Killed
            self.call_under_way = deadline and (verb, deadline, time.monotonic())
            try:
                self._worker.begin(verb, *arguments)
                await _readable(self._worker.fileno())
                if self._is_killed:
                    raise Killed
                outcome = Outcome(**self._worker.result())
            except Unavailable as error:
                raise Violation(CRASH, f"{error}\n{self.last_words()}") from None
            finally:
                self.call_under_way = None
        if deadline:
            history.counts["calls"] += 1
            history.judge_wait(self, verb, deadline, outcome)
        return outcome

    def processor_times(self):
        """The nanoseconds for which its main thread has run, and has waited for a core."""
        with suppress(OSError):
            if self.is_up:
                stat = Path(f"/proc/{self._worker.process.pid}/schedstat")
                return tuple(map(int, stat.read_text().split()[:2]))
        return None

    def signal(self, number):
        self._worker.process.send_signal(number)

    def kill(self):
        self.is_up, self._is_killed = False, True
        self.let_go()
        self.signal(signal.SIGKILL)

    def let_go(self):
        while self.held:
            self.held.popitem()[1].end()

    def require_alive(self):
        if self.is_up and (status := self._worker.process.poll()) is not None:
            raise Violation(CRASH, f"{self.name} ended with status {status}\n{self.last_words()}")

    def last_words(self):
        return self.log.read_text(errors="replace")[-6000:] if self.log.exists() else ""

    def close(self):
        if self._worker is not None:
            self._worker.kill()
            self._worker = None


class Fleet:
    def __init__(self, seed, bug, folder, valkey, history):
        self.seed, self.bug, self.folder, self.valkey = seed, bug, folder, valkey
        self.history, self.switch, self.token = history, Switch(), secrets.token_hex(16)
        self.members = [
            Member(self, f"{role.servant.lower()}-{at}", role) for at, role in enumerate(ROLES)
        ]
        self.coordinators, self.trainers, self.readers = (
            [member for member in self.members if member.role.servant == servant]
            for servant in ("Coordinator", "Trainer", "Reader")
        )
        self.pulls_at_once = FEWEST_PULLS_AT_ONCE  # It follows what the machine can bear.

    async def start(self):
        for number in range(weights.FOLDERS):
            for name, data in weights.files(self.seed, number).items():
                path = self.folder / "origins" / str(number) / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        await (switch := self.switch).open()
        for member in self.coordinators:
            port = await switch.route(member.slot, "valkey", self.valkey.port)
            member.way_out = f"redis://127.0.0.1:{port}"
        for member in self.trainers + self.readers:
            ports = [await switch.route(member.slot, c.slot, c.port) for c in self.coordinators]
            member.way_out = ",".join(f"127.0.0.1:{port}" for port in ports)
            switch.slots[member.port] = member.slot
        await asyncio.gather(*(member.start() for member in self.members))

    async def aclose(self):
        for member in self.members:
            member.close()
        await self.switch.close()


async def _readable(fd):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)
