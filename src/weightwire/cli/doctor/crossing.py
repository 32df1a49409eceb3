"""`--listen` and `--peer`: real bytes, both ways between two hosts, over each transport."""

import dataclasses
import uuid
from collections.abc import Iterator
from typing import Any

from weightwire.cli.doctor.finding import Finding, Status
from weightwire.cli.pair.follower import follow
from weightwire.cli.pair.hosts import Host, Role, require_device
from weightwire.cli.pair.link import PairError
from weightwire.cli.pair.meeting import checked_address
from weightwire.cli.pair.rig import End, EndFailed, Rig, leading
from weightwire.errors import InvalidInput
from weightwire.settings import Settings
from weightwire.telemetry import format_bytes

NBYTES = 128_000_000

_CHECK = "peer"
_CROSSER = Role(
    "test process",
    "weightwire.cli.doctor.crossing_end:Crosser",
    ("prepare", "hold", "pull", "release"),
)
_PULLS = 2  # The first also connects, and registers memory.
_FIXES = {
    "tcp": "let each host dial the other on any TCP port, with no NAT between",
    "local": (
        "run both as one user in one pid namespace, with kernel.yama.ptrace_scope=0 or "
        "CAP_SYS_PTRACE"
    ),
    "nixl": (
        "give both hosts an active RDMA port on the same fabric, and check that UCX_TLS and "
        "UCX_NET_DEVICES allow it. With UCX_LOG_LEVEL=info, UCX says what it tried"
    ),
}


def check_crossings(
    listen: str | None, peer: str | None, device: str, insecure: bool | None
) -> list[Finding]:
    """Both hosts get the same findings."""
    if listen is not None and peer is not None:
        raise InvalidInput("Give --listen on one host, and --peer on the other")
    settings = Settings.gather({"insecure": insecure})
    findings: list[Finding] = []
    try:
        if listen is not None:
            address = checked_address("--listen", listen)
            require_device(device)
            return _from_leader(follow(address, "doctor", [_CROSSER], device, settings))
        if peer is not None:
            address = checked_address("--peer", peer)
            require_device(device)
            with leading(address, "doctor", device, settings) as rig:
                for finding in _Crossings(rig, settings).check():
                    findings.append(finding)  # One by one, to keep them if the peer is lost.
                rig.finish(list(map(dataclasses.astuple, findings)))
    except PairError as error:
        findings.append(_lost(error))
    return findings


class _Crossings:
    def __init__(self, rig: Rig, settings: Settings) -> None:
        self._rig, self._settings = rig, settings
        self._hosts = rig.there, rig.here
        self._ends: list[End] = []

    def check(self) -> Iterator[Finding]:
        for transport in ("tcp", "local", "nixl"):
            if (obstacle := self._obstacle(transport)) is not None:
                yield obstacle
                continue
            self._rig.note(f"Moving bytes over {transport}.")
            for holder, reader in ((0, 1), (1, 0)):
                yield self._cross(transport, holder, reader)

    def _obstacle(self, transport: str) -> Finding | None:
        check = f"peer {transport}"
        if transport == "local" and not self._rig.shares_loopback:
            return Finding(check, "skip", "It works only within one host and network namespace")
        if transport == "nixl" and self._settings.requires_tls:
            return Finding(check, "skip", "NIXL is not encrypted, and TLS is required")
        if transport == "nixl" and (lacking := [h.ip for h in self._hosts if not h.nixl]):
            detail = f"NIXL is not installed on {' or '.join(dict.fromkeys(lacking))}"
            if not any(host.rdma for host in self._hosts):
                return Finding(check, "skip", f"{detail}, and neither host has RDMA")
            fix = "install the `nixl-cu12` or `nixl-cu13` extra on both hosts"
            return Finding(check, "warn", f"{detail}, so transfers use TCP and not RDMA", fix)
        return None

    def _cross(self, transport: str, holder: int, reader: int) -> Finding:
        route = f"{_name(self._hosts[holder])} to {_name(self._hosts[reader])}"

        def found(status: Status, detail: str, fix: str = _FIXES[transport]) -> Finding:
            return Finding(f"peer {transport}", status, f"{route}: {detail}", fix)

        try:
            sent, pulls = self._move(transport, holder, reader)
        except EndFailed as error:
            self._rig.stop_all()  # So that what this left behind is not blamed on the next.
            self._ends = []
            if transport in ("tcp", self._settings.transport):
                return found("fail", str(error))
            return found("warn", f"{error}. `auto` would use tcp")
        if any(pull["sha256"] != sent for pull in pulls):
            fix = "test both hosts' memory, and report this as a bug in weightwire"
            return found("fail", "the bytes that arrived are not those sent", fix)
        rate = f"{format_bytes(NBYTES)} arrived intact at {format_bytes(pulls[-1]['rate'])}/s"
        if self._in_file[reader]:
            rate += ", into a file, as that host has no torch"
        doubts = list(dict.fromkeys(text for pull in pulls for text in pull["fallbacks"]))
        if transport == "nixl" and (bare := self._without_rdma()):
            doubts.insert(0, f"not over RDMA, as {bare} has no usable port")
        return (
            found("warn", f"{rate}, but {'; '.join(doubts)}") if doubts else found("ok", rate, "")
        )

    def _without_rdma(self) -> str | None:
        apart = not self._rig.shares_loopback
        return next((host.ip for host in self._hosts if apart and not host.rdma), None)

    def _move(self, transport: str, holder: int, reader: int) -> tuple[str, list[Any]]:
        if not self._ends:
            self._ends = [self._rig.start_there(_CROSSER), self._rig.start_here(_CROSSER)]
            self._in_file = self._rig.call_all(self._ends, "prepare", NBYTES)
        version = uuid.uuid4().hex
        sent = self._ends[holder].call("hold", transport, version)
        pulls = [self._ends[reader].call("pull", transport, version) for _ in range(_PULLS)]
        self._ends[holder].call("release")
        return sent, pulls


def _name(host: Host) -> str:
    return host.ip if host.device == "cpu" else f"{host.ip} ({host.device})"


def _lost(error: PairError) -> Finding:
    return Finding(_CHECK, "fail", error.cause, error.fix)


def _from_leader(rows: object) -> list[Finding]:
    def finding(row: object) -> Finding:
        match row:
            case [str(check), "ok" | "skip" as status, str(detail), str(fix)]:
                return Finding(check, status, detail, fix)
            case [str(check), "warn" | "fail" as status, str(detail), str(fix)] if fix:
                return Finding(check, status, detail, fix)
        raise PairError(
            "The other host's findings cannot be read",
            "install the same version of weightwire on both hosts",
        )

    return list(map(finding, rows if isinstance(rows, list) else [rows]))
