"""The leader's side: processes on this host and on the other, all called in the same way."""

import itertools
import math
import select
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from weightwire.addresses import LOOPBACK, Address, own_ip
from weightwire.cli import output
from weightwire.cli.pair.hosts import Host, Role, Site, introduce
from weightwire.cli.pair.link import PULSE_SECONDS, Link
from weightwire.cli.pair.meeting import reach_follower
from weightwire.cli.worker import Worker
from weightwire.coordinator.server import serve_privately
from weightwire.errors import Unavailable, WeightwireError
from weightwire.settings import Settings


class EndFailed(Unavailable):
    """A call raised an error, took longer than the `timeout` setting, or lost its process."""


class OutOfTime(Unavailable):
    """A call was still running at the deadline that `Rig.until` set."""


class End:
    """A process on either host. `begin` and `result` are the two halves of `call`."""

    def __init__(self, rig: "Rig", name: str, way: Worker | int) -> None:
        self._rig, self.name, self.way = rig, name, way
        self.doing = ""
        self.answer: tuple[str | None, Any] | None = None  # An error, or a value.

    def call(self, method: str, *args: object) -> Any:
        self.begin(method, *args)
        return self.result()

    def begin(self, method: str, *args: object) -> None:
        self.doing, self.answer = method, None
        self._rig.order(self, method, args)

    def result(self) -> Any:
        return self._rig.results_of([self])[0]


class Rig:
    """With no link, the other host is this one."""

    def __init__(self, site: Site, here: Host, there: Host, link: Link | None) -> None:
        self.here, self.there, self.paired = here, there, link is not None
        self._site, self._link = site, link
        self.settings = site.settings()
        self._patience = self.settings.timeout
        self._deadline = math.inf
        self._ends: list[End] = []
        self._numbers = itertools.count()

    @property
    def shares_loopback(self) -> bool:
        return self.here.network == self.there.network

    def start_here(self, role: Role) -> End:
        where = f" on {self.here.ip}" if self.paired else ""
        self._ends.append(End(self, f"the {role.name}{where}", role.start(self._site)))
        return self._ends[-1]

    def start_there(self, role: Role) -> End:
        if self._link is None:
            return self.start_here(role)
        self._link.send("start", number := next(self._numbers), role.name)
        self._ends.append(End(self, f"the {role.name} on {self.there.ip}", number))
        return self._ends[-1]

    def stop_all(self) -> None:
        if self._link is not None:
            self._link.send("stop")
        while self._ends:
            if isinstance(worker := self._ends.pop().way, Worker):
                worker.kill()

    def is_sound(self) -> bool:
        """After a failure: whether every process is alive, and free to take another call."""
        if any(end.doing and end.answer is None for end in self._ends):
            return False
        try:
            self.call_all(self._ends, "ping")
        except (EndFailed, OutOfTime):
            return False
        return True

    def order(self, end: End, method: str, args: Sequence[object]) -> None:
        if isinstance(end.way, Worker):
            end.way.begin(method, *args)
        elif self._link is not None:
            self._link.send("call", end.way, method, args)

    def call_all(self, ends: Sequence[End], method: str, *args: object) -> list[Any]:
        for end in ends:
            end.begin(method, *args)
        return self.results_of(ends)

    def results_of(self, ends: Sequence[End]) -> list[Any]:
        """Raises the earliest failure at once, for the others may be waiting on that one."""
        began = time.monotonic()
        while True:
            self._hear_link()
            for end in ends:
                if end.answer is not None and end.answer[0] is not None:
                    raise EndFailed(f"In {end.name}: {end.answer[0]}")
            if not (busy := [end for end in ends if end.answer is None]):
                return [end.answer[1] for end in ends if end.answer is not None]
            now, late = time.monotonic(), f"{busy[0].doing!r} in {busy[0].name}"
            if now >= self._deadline:
                raise OutOfTime(f"The time ran out during {late}")
            if now >= began + self._patience:
                raise EndFailed(
                    f"{late} did not finish in {self._patience:.3g} s: "
                    "if it is only slow, raise WEIGHTWIRE_TIMEOUT on both hosts"
                )
            self._hear_workers(busy, min(PULSE_SECONDS, self._deadline - now))

    @contextmanager
    def until(self, deadline: float) -> Iterator[None]:
        outer, self._deadline = self._deadline, min(self._deadline, deadline)
        try:
            yield
        finally:
            self._deadline = outer

    def note(self, text: str) -> None:
        """Progress, for both hosts."""
        output.note(text)
        if self._link is not None:
            self._link.send("note", text)

    def finish(self, results: object) -> None:
        """Give the other host its copy of the results, which ends its command."""
        self.stop_all()
        if self._link is not None:
            self._link.send("done", results)

    def _hear_workers(self, busy: Sequence[End], seconds: float) -> None:
        near = {end.way: end for end in busy if isinstance(end.way, Worker)}
        sources: list[Worker | Link] = [*near, *filter(None, [self._link])]
        for worker in select.select(sources, [], [], seconds)[0]:
            if isinstance(worker, Worker):
                near[worker].answer = answer_of(worker)

    def _hear_link(self) -> None:
        while self._link is not None and (message := self._link.poll()) is not None:
            match message:
                case ["answer", int(number), str() | None as error, value]:
                    for end in self._ends:  # It may be from one that has since been stopped.
                        if end.way == number:
                            end.answer = error, value
                case _:
                    raise self._link.confused()


def answer_of(worker: Worker) -> tuple[str | None, Any]:
    try:
        return None, worker.result()
    except WeightwireError as error:
        return str(error), None


@contextmanager
def alone(device: str, settings: Settings) -> Iterator[Rig]:
    host = Host.this(own_ip(LOOPBACK), device, settings)
    with (
        serve_privately() as coordinator,
        _rig(coordinator.address, host, host, None, settings) as rig,
    ):
        yield rig


@contextmanager
def leading(address: Address, command: str, device: str, settings: Settings) -> Iterator[Rig]:
    with reach_follower(address, command, settings) as link:
        here, there = introduce(link, command, device, settings)
        match link.receive(settings.timeout):
            case ["coordinator", int(port)]:
                server = str(Address(there.ip, port))
            case _:
                raise link.confused()
        with _rig(server, here, there, link, settings) as rig:
            yield rig


@contextmanager
def _rig(
    server: str, here: Host, there: Host, link: Link | None, settings: Settings
) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        site = Site(server, here.ip, there.ip, here.device, settings.insecure, folder)
        rig = Rig(site, here, there, link)
        try:
            yield rig
        finally:
            rig.stop_all()
