"""Real interfaces in a network namespace that sysfs does not show. They carry no traffic."""

import json
import subprocess
import sys

import pytest

NETWORK = """
ip link add name eth0 type veth peer name eth01
ip addr add 10.77.0.1/24 dev eth0
ip addr add 10.77.0.2/24 dev eth0 label eth0:1
ip addr add fd77::1/64 dev eth0 nodad
ip addr add fe80::1/64 dev eth0 nodad
ip addr add 10.78.0.1/24 dev eth01
ip addr add fe80::1/64 dev eth01 nodad
ip link add name br0 type bridge
ip addr add 10.79.0.1/24 dev br0
ip addr add 10.80.0.1/32 dev lo
exec "$@"
"""

PRELUDE = """
import json, sys
from pathlib import Path
from tests.support.load import Host

root = Path(sys.argv[1])
(root / "self/net").mkdir(parents=True)

def count(**tenths):  # Of a veth's 10 Gb/s over five seconds, as (received, sent).
    rows = [
        f"{name:>6}:{rx * 625_000_000} 1 0 0 0 0 0 0 {tx * 625_000_000} 1 0 0 0 0 0 0"
        for name, (rx, tx) in tenths.items()
    ]
    (root / "self/net/dev").write_text("\\n".join(["Inter-| Receive", " face |bytes", *rows]))

def show(value):
    print(json.dumps(value))
"""


@pytest.fixture
def in_namespace(tmp_path):
    if subprocess.run("unshare -rn ip link", shell=True, capture_output=True).returncode:
        pytest.skip("needs user namespaces and iproute2")

    def run(script):
        python = [sys.executable, "-c", PRELUDE + script, tmp_path]
        result = subprocess.run(
            ["unshare", "-rn", "sh", "-ec", NETWORK, "sh", *python], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()], result.stderr

    return run


def test_the_interface_that_has_the_address_counts(in_namespace):
    of_eth0 = ["10.77.0.1", "10.77.0.2", "::ffff:10.77.0.1", "fd77::1", "fe80::1%eth0"]
    expected = {
        **dict.fromkeys(of_eth0, 0.3),
        **dict.fromkeys(["10.78.0.1", "fe80::1%eth01"], 0.7),
        **dict.fromkeys(["10.79.0.1", "10.80.0.1", "10.81.0.1"]),
    }
    assert in_namespace(f"""
hosts = {{ip: Host(root, ip, procfs=root) for ip in {list(expected)}}}
for n in (0, 1):
    count(lo=(n, n), br0=(n, n), eth01=(7 * n, 2 * n), eth0=(n, 3 * n))
    show({{ip: host.beat() for ip, host in hosts.items()}})
""") == ([dict.fromkeys(expected), expected], "")


def test_the_kernels_counters_are_those_of_this_namespace(in_namespace):
    assert in_namespace("""
host = Host(root, "10.78.0.1")
show(host.beat())
show(host.beat())
""") == ([None, 0.0], "")


def test_ethernet_counts_only_while_no_rdma_port_can_be_read(in_namespace):
    loads, _ = in_namespace("""
host = Host(root, "10.77.0.1", procfs=root)
for beat, words in enumerate([0, 0, None, None]):
    host.port("mlx5_0:1", words)
    count(eth0=(0, 4 * beat))
    show(host.beat())
""")
    assert loads == [None, 0.0, None, 0.4]


def test_a_reset_and_a_failed_read_are_unknown(in_namespace):
    loads, warnings = in_namespace("""
host = Host(root, "10.77.0.1", procfs=root)
for sent in [5, 1, 2, None, None, 3, 5]:
    count(eth0=(0, sent)) if sent else (root / "self/net/dev").write_text("eth0: 1 2")
    show(host.beat())
""")
    assert loads == [None, None, 0.1, None, None, None, 0.2]
    assert len(warnings.splitlines()) == 1
