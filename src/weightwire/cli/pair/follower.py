"""The listening side: it embeds the coordinator, and runs what its roles allow for the leader."""

import select
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from weightwire.addresses import Address, parse_address
from weightwire.cli.output import note
from weightwire.cli.pair.hosts import Role, Site, introduce
from weightwire.cli.pair.link import PULSE_SECONDS, Link, PairError
from weightwire.cli.pair.meeting import wait_for_leader
from weightwire.cli.pair.rig import answer_of
from weightwire.cli.worker import Worker
from weightwire.coordinator.server import serve_privately
from weightwire.settings import Settings

_MAX_PROCESSES = 8


def follow(
    address: Address, command: str, roles: Sequence[Role], device: str, settings: Settings
) -> Any:
    """Returns the results that the leader ends with."""
    with wait_for_leader(address, command, settings) as link:
        here, there = introduce(link, command, device, settings)
        note(f"{there.ip} has joined.")
        listen = str(Address(here.ip, 0))
        with (
            serve_privately(listen, insecure=settings.insecure) as coordinator,
            tempfile.TemporaryDirectory() as folder,
        ):
            link.send("coordinator", parse_address(coordinator.address).port)
            site = Site(coordinator.address, here.ip, there.ip, device, settings.insecure, folder)
            follower = _Follower(link, roles, site)
            try:
                # Twice, so that a leader who waits for one call is the first to give up.
                return follower.obey(2 * settings.timeout)
            finally:
                follower.stop_all()


class _Follower:
    def __init__(self, link: Link, roles: Sequence[Role], site: Site) -> None:
        self._link, self._site = link, site
        self._roles = {role.name: role for role in roles}
        self._started: dict[int, tuple[Role, Worker]] = {}
        self._busy: dict[Worker, int] = {}

    def obey(self, patience: float) -> Any:
        ordered = time.monotonic()
        while time.monotonic() - ordered < patience:
            match self._link.poll():
                case None:
                    self._pass_on_answers()
                    continue
                case ["start", int(number), str(name)] if self._may_start(number, name):
                    role = self._roles[name]
                    self._started[number] = role, role.start(self._site)
                case ["call", int(number), str(method), list(args)] if self._may_call(
                    number, method
                ):
                    _, worker = self._started[number]
                    self._busy[worker] = number
                    worker.begin(method, *args)
                case ["stop"]:
                    self.stop_all()
                case ["note", str(text)]:
                    note(text)
                case ["done", results]:
                    return results
                case _:
                    raise self._link.confused()
            ordered = time.monotonic()
        raise PairError(
            f"The command on {self._link.their_ip} asked for nothing in {patience:.3g} s",
            "see its output, and if it is only slow raise WEIGHTWIRE_TIMEOUT on both hosts",
        )

    def stop_all(self) -> None:
        self._busy.clear()
        while self._started:
            _, (_, worker) = self._started.popitem()
            worker.kill()

    def _may_start(self, number: int, name: str) -> bool:
        room = len(self._started) < _MAX_PROCESSES
        return room and number not in self._started and name in self._roles

    def _may_call(self, number: int, method: str) -> bool:
        if number not in self._started:
            return False
        role, worker = self._started[number]
        return role.allows(method) and worker not in self._busy

    def _pass_on_answers(self) -> None:
        sources: list[Worker | Link] = [*self._busy, self._link]
        for worker in select.select(sources, [], [], PULSE_SECONDS)[0]:
            if isinstance(worker, Worker):
                self._link.send("answer", self._busy.pop(worker), *answer_of(worker))
