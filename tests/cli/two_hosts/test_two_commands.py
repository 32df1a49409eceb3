"""`bench` and `doctor` as a user runs them: one command on each of two hosts."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.commands import COMMAND
from tests.support.hosts import require_namespaces, two_hosts
from tests.support.waiting import eventually

PLACE = "10.77.0.1:8002"
SMALL = ("--shape", "dense", "--size", "5MB", "--rounds", "1")
ENDLESS = ("--shape", "moe", "--size", "1MB", "--rounds", "100000", "--only", "^raw socket")
# These hosts share a kernel, so UCX would otherwise find shared memory between them.
ON_BOTH = {"WEIGHTWIRE_TOKEN": "between hosts", "UCX_NET_DEVICES": "eth0", "UCX_TLS": "tcp,self"}
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None"


class Command:
    def __init__(self, words, env, folder):
        folder.mkdir()
        self._out, self._err = folder / "out", folder / "err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                words, env=env, stdout=out, stderr=err, start_new_session=True
            )

    @property
    def said(self):
        return self._err.read_text()

    def output(self, status=0):
        assert self.process.wait(100) == status, self._out.read_text() + self.said
        return self._out.read_text()

    def error(self):
        assert self.output(1) == ""
        return self.said.splitlines()[-1]

    def children(self):
        pid = self.process.pid
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


@pytest.fixture
def on(tmp_path):
    """Starts a command on host 1 or 2."""
    require_namespaces()
    started = []

    def start(host, *arguments, **env):
        env = os.environ | ON_BOTH | env
        words = [*hosts[host - 1], *COMMAND, *arguments]
        started.append(Command(words, env, tmp_path / str(len(started))))
        return started[-1]

    with two_hosts() as hosts:
        yield start
        for command in started:
            with suppress(ProcessLookupError):
                os.killpg(command.process.pid, signal.SIGKILL)
            command.process.wait()


def rows_of(table):
    return re.findall(r"^(\S.*?)  +[\d.]+  +(\S.*?)  +[\d.]+  ", table, re.MULTILINE)


def test_both_hosts_print_every_path_beside_its_baseline(on):
    listener = on(1, "bench", "--listen", "[::]:8002")
    table = on(2, "bench", "--peer", PLACE, *SMALL, "--only", "^(?!idle)").output()
    assert listener.output() == table
    assert table.startswith("From 10.77.0.1 to 10.77.0.2\n")
    assert rows_of(table) == [
        ("tcp", "raw socket"),
        ("tcp", "4 raw sockets"),
        ("nixl*", "bare NIXL"),
        ("tcp, busy sender", "tcp"),
    ]
    assert re.search(r"^\* nixl: .*TCP", table, re.MULTILINE)


def test_a_broken_transport_loses_only_its_own_rows(on):
    """Also with a device on one host, over IPv6, and with no token."""
    both = ("--insecure", "--json")
    env = {"WEIGHTWIRE_TOKEN": ""}
    listener = on(1, "bench", "--listen", "[fd77::1]:8002", "--device", "cpu:0", *both, **env)
    flags = ("--peer", "[fd77::1]:8002", *SMALL, "--only", "^(tcp|nixl)", *both)
    results = json.loads(on(2, "bench", *flags, UCX_TLS="none_such", **env).output(1))
    assert json.loads(listener.output(1)) == results
    rates = results["shapes"]["dense"]["seconds"]
    assert {name: len(times) for name, times in rates.items()} == dict.fromkeys(
        ["tcp, device to host", "raw socket", "4 raw sockets"], 1
    )
    assert [failure.partition(" failed")[0] for failure in results["failures"]] == [
        "dense: bare NIXL, device to host",
        "dense: nixl, device to host",
    ]


def test_trainers_on_one_host_sync_readers_on_the_other(on):
    listener = on(1, "bench", "--listen", PLACE)
    flags = ("--suite", "sync", "--part", "steps", "--json")
    dense = json.loads(on(2, "bench", "--peer", PLACE, *SMALL, *flags).output())["steps"]["dense"]
    assert list(dense["seconds"]) == ["tcp", "nixl", "broadcast"]
    assert dense["loopback_bytes"]["tcp"][0] > dense["kept_bytes"]
    assert re.findall(r"^dense: (.*), against broadcast", listener.output(), re.MULTILINE) == [
        "tcp",
        "nixl*",
    ]


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (0, signal.SIGKILL, r"10\.77\.0\.1 is lost, as (it closed|the connection failed)"),
        (1, signal.SIGTERM, r"10\.77\.0\.2 stopped \(it was interrupted\)"),
        (1, signal.SIGSTOP, r"10\.77\.0\.2 is lost, as it was silent for 3 s"),
    ],
    ids=["killed", "terminated", "frozen"],
)
def test_losing_either_command_ends_the_other_and_its_processes(on, victim, number, message):
    env = {"WEIGHTWIRE_STALL_TIMEOUT": "1"}
    commands = [
        on(1, "bench", "--listen", PLACE, **env),
        on(2, "bench", "--peer", PLACE, *ENDLESS, **env),
    ]
    lost, survivor = commands[victim], commands[1 - victim]
    (child,) = eventually(survivor.children, 60)
    if number == signal.SIGKILL:
        eventually(lambda: "round 2 " in survivor.said, 60)
    lost.process.send_signal(number)
    assert re.match(f"error: The command on {message}", survivor.error())
    assert not Path("/proc", child).exists()


def test_with_no_token_a_wrong_one_or_nobody_there_the_error_says_what_to_do(on):
    listener = on(1, "bench", "--listen", PLACE)
    wrong = on(2, "bench", "--peer", PLACE, WEIGHTWIRE_TOKEN="wrong")
    nobody = on(2, "bench", "--peer", "10.77.0.1:8003", WEIGHTWIRE_TIMEOUT="0.5")
    open_peer = on(2, "bench", "--peer", PLACE, WEIGHTWIRE_TOKEN="")
    open_listener = on(1, "bench", "--listen", "10.77.0.1:8004", WEIGHTWIRE_TOKEN="")
    assert "refused the token: set the same WEIGHTWIRE_TOKEN" in wrong.error()
    assert re.search(r"Nobody answered at 10\.77\.0\.1:8003.*bench --listen", nobody.error())
    assert "10.77.0.2 with no token" in open_peer.error()
    assert "10.77.0.1 with no token" in open_listener.error()
    eventually(lambda: "Turned 10.77.0.2 away" in listener.said)
    assert listener.process.poll() is None


def test_the_doctor_crosses_both_ways_and_sees_that_ucx_used_tcp(on, tmp_path):
    """One of the hosts has no torch."""
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_TORCH)
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    commands = [
        on(1, "doctor", "--json", "--listen", PLACE, PYTHONPATH=path),
        on(2, "doctor", "--json", "--peer", PLACE),
    ]
    for command in commands:
        command.process.wait(100)  # With no coordinator, another check may fail.
    theirs, ours = (
        [finding for finding in findings if re.match("peer (?!memory)", finding["check"])]
        for findings in (json.loads(c.output(c.process.returncode))["findings"] for c in commands)
    )
    assert theirs == ours
    there, back = "10.77.0.1 to 10.77.0.2", "10.77.0.2 to 10.77.0.1"
    assert [(f["check"], f["status"], f["detail"].partition(":")[0]) for f in ours] == [
        ("peer tcp", "ok", there),
        ("peer tcp", "ok", back),
        ("peer local", "skip", "It works only within one host and network namespace"),
        ("peer nixl", "warn", there),
        ("peer nixl", "warn", back),
    ]
    assert "into a file" in ours[1]["detail"]
    assert all(
        re.search(r"intact at .*/s.*fell back to TCP", f["detail"]) and f["fix"] for f in ours[3:]
    )
