"""Hosts on shaped links: network namespaces on bridges that have a namespace of their own."""

import json
import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from benchmarks.swarm import kernel

NEAR, FAR = "r1", "r2"
BURST_BYTES = 1 << 20  # What a link that has been idle sends at once.

_SWITCH = "switch"
_TAP_QUEUE = 20_000  # The default would drop packets whenever wirefilter waits for a core.


class Failed(Exception):
    """A measurement that did not finish."""


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    mbit: int | None
    rack: str = NEAR


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise Failed(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def _shape(namespace, device, mbit):
    if mbit is not None:
        tbf = f"tbf rate {mbit}mbit burst {BURST_BYTES} latency 20ms"
        _run(f"tc -n {namespace} qdisc add dev {device} root {tbf}")


@contextmanager
def build_lab(hosts, uplink_mbit=None, delay_ms=0):
    """Hosts in the far rack are behind an uplink, which has either a rate or a delay."""
    with ExitStack() as stack:
        yield Lab(stack, hosts, uplink_mbit, delay_ms)


class Lab:
    def __init__(self, stack, hosts, uplink_mbit, delay_ms):
        self._stack, self._hosts = stack, hosts
        self._racks = sorted({host.rack for host in hosts})
        self._add_namespace(_SWITCH)
        for rack in self._racks:
            _run(f"ip -n {_SWITCH} link add {rack} up type bridge")
        if FAR in self._racks:
            self._add_uplink(uplink_mbit, delay_ms)
        for host in hosts:
            self._add_host(host)

    def start(self, namespace, command, **options):
        """Run a program, given as a line or as its words, until it ends or the lab does."""
        words = command.split() if isinstance(command, str) else command
        process = subprocess.Popen(
            ["ip", "netns", "exec", namespace, *words],
            preexec_fn=kernel.die_with_parent,
            process_group=0,
            **options,
        )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def throttle(self, sender, receivers, mbit):
        """Limit what an unshaped host sends to each of these, and not their sum."""
        tc, device = f"tc -n {sender.name}", "add dev eth0"
        rate = f"rate {mbit}mbit burst {BURST_BYTES} cburst {BURST_BYTES} quantum 65536"
        _run(f"{tc} qdisc {device} root handle 1: htb")
        for number, host in enumerate(receivers, 1):
            match = f"protocol ip u32 match ip dst {host.address}"
            _run(f"{tc} class {device} parent 1: classid 1:{number} htb {rate}")
            _run(f"{tc} filter {device} parent 1: {match} flowid 1:{number}")

    def counters(self):
        """Each host's bytes so far, and the uplink's as seen from the near rack."""
        links = json.loads(_run(f"ip -n {_SWITCH} -json -statistics link"))
        ports = {link["ifname"]: link["stats64"] for link in links}
        counters = {
            host.name: {
                "sent": ports[host.name]["rx"]["bytes"],
                "received": ports[host.name]["tx"]["bytes"],
            }
            for host in self._hosts
        }
        if FAR in self._racks:
            near, far = ports[f"up-{NEAR}"], ports[f"up-{FAR}"]
            counters["uplink"] = {
                "sent": near["tx"]["bytes"],
                "received": near["rx"]["bytes"],
                "packets_offered": near["tx"]["packets"] + near["tx"]["dropped"],
                "packets_delivered": far["rx"]["packets"],
            }
        return counters

    def tcp_settings(self, host):
        return {
            name: " ".join(_run(f"ip netns exec {host.name} cat /proc/sys/net/ipv4/{name}").split())
            for name in ("tcp_rmem", "tcp_wmem", "tcp_congestion_control")
        }

    def _add_namespace(self, name):
        _run(f"ip netns add {name}")
        self._stack.callback(_run, f"ip netns delete {name}")

    def _add_host(self, host):
        name = host.name
        self._add_namespace(name)
        _run(f"ip -n {_SWITCH} link add {name} type veth peer name eth0 netns {name}")
        _run(f"ip -n {_SWITCH} link set {name} master {host.rack} up")
        _run(f"ip -n {name} address add {host.address}/24 dev eth0")
        _run(f"ip -n {name} link set eth0 up")
        _run(f"ip -n {name} link set lo up")
        _shape(name, "eth0", host.mbit)
        _shape(_SWITCH, name, host.mbit)

    def _add_uplink(self, mbit, delay_ms):
        if delay_ms:
            self._add_delay_line(delay_ms)
        else:
            _run(f"ip -n {_SWITCH} link add up-{NEAR} type veth peer name up-{FAR}")
            for rack in self._racks:
                _shape(_SWITCH, f"up-{rack}", mbit)
        for rack in self._racks:
            _run(f"ip -n {_SWITCH} link set up-{rack} master {rack} up")

    def _add_delay_line(self, delay_ms):
        """Two taps, and a wirefilter for each direction between them."""
        plugs = []
        for rack in self._racks:
            _run(f"ip -n {_SWITCH} tuntap add up-{rack} mode tap")
            _run(f"ip -n {_SWITCH} link set up-{rack} txqueuelen {_TAP_QUEUE}")
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            plugs.append(self.start(_SWITCH, f"vde_plug tap://up-{rack}", **pipes))
        for before, after in (plugs, reversed(plugs)):
            wire = self.start(
                _SWITCH,
                f"wirefilter -d {delay_ms}",
                stdin=before.stdout,
                stdout=after.stdin,
                stderr=subprocess.DEVNULL,
            )
            # A real wire does not slow down when its ends are busy.
            for process in (before, wire):
                os.setpriority(os.PRIO_PROCESS, process.pid, -20)
