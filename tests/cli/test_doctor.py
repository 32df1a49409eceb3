import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import weightwire as ww
from tests.support.machines import NO_GID, Machine, eight_by_eight, flat, write
from weightwire.cli.doctor import versions
from weightwire.cli.doctor.backend import check_backend
from weightwire.cli.doctor.gpus import Gpu, check_gpus, check_peer_memory
from weightwire.cli.doctor.network import check_network
from weightwire.cli.doctor.ptrace import check_ptrace
from weightwire.cli.doctor.rdma import check_locked_memory, check_ports
from weightwire.cli.doctor.run import run_doctor
from weightwire.cli.doctor.siblings import Crashed, two_siblings
from weightwire.cli.doctor.system import System
from weightwire.cli.doctor.transports import check_transports
from weightwire.fabric.rdma.nics import Port, rdma_ports
from weightwire.settings import Settings

ROOT = Path(__file__).parents[2]
TOKEN = "a token that must never be shown"
TRANSPORTS = [f"transport {name}" for name in ("tcp", "local", "auto", "nixl")]
NO_TORCH = "import sys; sys.modules['torch'] = None\n"
# A real seccomp filter, as a container would have, that refuses process_vm_readv with EPERM.
NO_READING = """
import ctypes, platform, struct
call = {"x86_64": 310, "aarch64": 270}[platform.machine()]
steps = [(0x20, 0, 0, 0), (0x15, 0, 1, call), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
assert not prctl(38, ctypes.c_ulong(1), zero, zero, zero)
assert not prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code)))
"""
NIXL_ABORTS = """
import os
def hook(event, arguments):
    if event == "import" and arguments[0].endswith("._bindings"):
        os.write(2, b"UCX FATAL \\x1b[31mgave up\\n")
        os.abort()
sys.addaudithook(hook)
"""


@pytest.fixture
def children_run(tmp_path, monkeypatch):
    def install(code):
        write(tmp_path / "site", **{"sitecustomize.py": code})
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return install


@pytest.fixture
def nobody():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return Machine(tmp_path)


def system_of(machine):
    return System(machine.sysfs, machine.dev, machine.procfs)


def doctor(server, as_json=True, device="cpu", peer=None):
    run_doctor(server, as_json, listen=None, peer=peer, device=device, insecure=None)


def by_check(findings):
    return {finding.check: finding for finding in findings}


def network(**settings):
    return by_check(check_network(Settings.gather(settings)))


def assert_finding(finding, status, text):
    assert finding.status == status, finding
    assert re.search(text, f"{finding.detail} -> {finding.fix}"), finding


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_healthy_machine_passes_and_leaves_no_trace(device, monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("WEIGHTWIRE_TOKEN", TOKEN)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with ww.serve() as coordinator:
        monkeypatch.setenv("WEIGHTWIRE_STORE", f"sqlite://{tmp_path}/the-user's.db")
        doctor(coordinator.address, device=device)
    out, err = capfd.readouterr()
    result = json.loads(out)
    statuses = {finding["check"]: finding["status"] for finding in result["findings"]}
    expected = ["coordinator", "token", "address", "torch", "nixl", "ptrace", *TRANSPORTS]
    if device == "cuda" and "UCX fell back to TCP" in out:  # It does with no RDMA or NVLink.
        expected.remove("transport nixl")
    assert result["ok"] and {statuses[check] for check in expected} == {"ok"}, out
    assert TOKEN not in out and not err
    assert not list(tmp_path.iterdir())


def test_a_sick_machine_without_torch_gets_each_cause_and_fix(
    children_run, nobody, capfd, monkeypatch
):
    children_run(NO_TORCH + NO_READING + NIXL_ABORTS)
    monkeypatch.setenv("WEIGHTWIRE_TIMEOUT", "0.01")
    with pytest.raises(SystemExit, match="1"):
        doctor(nobody, as_json=False, peer=nobody)
    out, err = capfd.readouterr()
    for line in (
        r"fail +coordinator .*cannot be reached.*\n +Fix: start one",
        r"warn +ptrace .*Operation not permitted.*\n +Fix: ",
        r"ok +transport tcp ",
        r"warn +transport local .*does not let this process read it.*\n +Fix: ",
        r"warn +transport auto .*over tcp; .*local",
        r"warn +transport nixl +The holder died \(Aborted\).*FATAL \\x1b\[31mgave up\n +Fix: ",
        r"fail +peer +Nobody answered",
        r"\d+ passed, \d+ warned, 2 failed\.$",
    ):
        assert re.search(f"^{line}", out, re.MULTILINE), out
    assert "gave up" not in err


def test_a_device_that_cannot_be_used_is_one_failure(children_run, server, capfd):
    children_run(NO_TORCH)
    with pytest.raises(SystemExit, match="1"):
        doctor(server, device="cuda:7")
    result = json.loads(capfd.readouterr().out)
    failed = [finding["detail"] for finding in result["findings"] if finding["status"] == "fail"]
    assert (result["ok"], failed) == (False, ["The device cuda:7 needs torch"])
    with pytest.raises(ww.InvalidInput, match="--device 'gpu' is invalid"):
        doctor(server, device="gpu")


def test_a_child_that_hangs_is_ended_and_replaced(monkeypatch):
    with two_siblings(Settings()) as siblings:
        pid, _, _ = siblings.call("holder", "show_word")
        os.kill(pid, signal.SIGSTOP)
        with monkeypatch.context() as patch, pytest.raises(Crashed, match="holder hung"):
            patch.setattr("weightwire.cli.doctor.siblings._PATIENCE_SECONDS", 0.01)
            siblings.call("holder", "gpus")
        assert not Path(f"/proc/{pid}").exists()
        assert siblings.call("holder", "show_word")[0] != pid


@pytest.mark.parametrize(
    ("setting", "has_rdma", "status"),
    [("auto", False, "skip"), ("auto", True, "warn"), ("nixl", False, "fail")],
)
def test_a_missing_nixl_matters_where_it_would_be_used(monkeypatch, setting, has_rdma, status):
    monkeypatch.setattr("weightwire.transport.nixl.installed_package", lambda: None)
    monkeypatch.setattr("weightwire.cli.doctor.transports._FIXES", {"nixl": ""})
    (finding,) = check_transports(None, Settings(transport=setting), "cpu", has_rdma)
    assert_finding(finding, status, "not installed")


def test_ptrace_is_explained_by_yama_then_seccomp(children_run, machine):
    children_run(NO_READING)
    with two_siblings(Settings()) as siblings:
        for scope, capabilities, seccomp, text in (
            (1, 0, 2, "ptrace_scope is 1 -> run `sysctl"),
            (2, 1 << 14, 0, "ptrace_scope is 2 -> .*CAP_SYS_PTRACE"),
            (3, 1 << 19, 0, "ptrace_scope is 3 -> .*reboot"),
            (1, 1 << 19, 2, "seccomp filter is on"),
            (0, 0, 0, "AppArmor"),
        ):
            write(machine.procfs / "sys/kernel/yama", ptrace_scope=scope)
            status = f"CapEff:\t{capabilities:016x}\nSeccomp_filters:\t2\nSeccomp:\t{seccomp}"
            write(machine.procfs / "self", status=status)
            assert_finding(check_ptrace(siblings, system_of(machine)), "warn", text)


@pytest.mark.parametrize(
    ("theirs", "ours", "status", "text"),
    [
        (TOKEN, {"token": "wrong " + TOKEN}, "fail", "refused the token -> set WEIGHTWIRE_TOKEN"),
        (TOKEN, {}, "fail", "needs a token -> set"),
        (None, {"token": TOKEN}, "warn", "coordinator asks for none"),
        ("short", {"token": "short"}, "warn", "guessed"),
        (None, {"insecure": True}, "warn", "anyone"),
        (None, {}, "ok", "only on loopback"),
    ],
)
def test_the_token_is_tried(theirs, ours, status, text):
    with ww.serve(token=theirs) as coordinator:
        found = network(server=coordinator.address, **ours)
    assert_finding(found["token"], status, text)
    assert TOKEN not in repr(found)


def test_a_coordinator_that_nobody_named_is_not_dialled(monkeypatch):
    monkeypatch.setattr("weightwire.cli.doctor.network._ask_coordinator", pytest.fail)
    monkeypatch.setenv("WEIGHTWIRE_SERVER", "not an address")
    assert_finding(network()["coordinator"], "skip", "--server")


def test_peers_are_dialled_in_place_of_a_coordinator(connect, nobody):
    holder = connect(token=TOKEN)._node.listen()[0].address
    assert_finding(network(peers=holder, token=TOKEN)["peers"], "ok", holder)
    assert_finding(network(peers=holder)["token"], "fail", "WEIGHTWIRE_TOKEN")
    assert_finding(network(peers=nobody)["peers"], "warn", "does not answer")


def test_a_port_that_is_taken_fails(server):
    found = network(server=server, port=server.rpartition(":")[2])
    assert_finding(found["address"], "fail", "Cannot listen.* -> change the `port`")


def test_the_address_is_checked_against_a_coordinator_beyond_loopback():
    if subprocess.run("unshare -rn ip link", shell=True, capture_output=True).returncode:
        pytest.skip("needs user namespaces and iproute2")
    script = """
import weightwire as ww
from weightwire.cli.doctor.network import check_network
from weightwire.settings import Settings
with ww.serve("10.9.0.1:0", insecure=True) as coordinator:
    for given in ({}, {"host": "127.0.0.1"}, {"insecure": 1}, {"insecure": 1, "host": "10.9.0.2"}):
        print(check_network(Settings.gather({"server": coordinator.address, **given}))[-1])
"""
    setup = 'ip link set lo up && ip address add 10.9.0.1/32 dev lo && exec "$@"'
    command = ["unshare", "-rn", "sh", "-c", setup, "sh", sys.executable, "-c", script]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    expected = (
        "'fail'.*with no token.*WEIGHTWIRE_TOKEN",
        "'fail'.*advertise 127.0.0.1.*WEIGHTWIRE_HOST",
        "'ok'.*advertised 10.9.0.1",
        "'fail'.*Cannot listen on 10.9.0.2",
    )
    for line, pattern in zip(lines, expected, strict=True):
        assert re.search(pattern, line), line


@pytest.mark.parametrize(
    ("options", "devices", "status", "text"),
    [
        ({}, "all", "ok", r"use mlx5_0:1 \(InfiniBand, 400 Gb/s\); not mlx5_1:1 \(its uverbs"),
        ({"given": False}, "all", "warn", "--device /dev/infiniband"),
        ({"state": "2: INIT"}, "all", "warn", "subnet manager"),
        ({"layer": "Ethernet", "gid": NO_GID}, "all", "warn", "an IP address"),
        ({}, "eth0", "warn", "-> unset UCX_NET_DEVICES"),
    ],
)
def test_unusable_ports_get_the_nearest_fix(machine, monkeypatch, options, devices, status, text):
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    machine.nic("mlx5_0", flat(1), **options)
    machine.nic("mlx5_1", flat(2), given=False)
    assert_finding(check_ports(rdma_ports(machine.sysfs, machine.dev)), status, text)


@pytest.mark.parametrize(
    ("limit", "capabilities", "uid_map", "status"),
    [
        ("unlimited", 0, "0 0 4294967295", "ok"),
        (2**36, 0, "0 0 4294967295", "ok"),
        (2**23, 1 << 14, "0 0 4294967295", "ok"),
        (2**23, 1 << 19, "0 0 4294967295", "warn"),
        (2**23, 1 << 14, "0 1000 1", "warn"),
    ],
)
def test_locked_memory(machine, limit, capabilities, uid_map, status):
    limits = f"Max open files  1024  1024  files\nMax locked memory  {limit}  unlimited  bytes"
    write(machine.procfs / "self", limits=limits, uid_map=uid_map)
    write(machine.procfs / "self", status=f"CapPrm:\t{1 << 14:x}\nCapEff:\t{capabilities:016x}")
    write(machine.procfs, meminfo=f"MemTotal:  {2**26} kB")
    assert check_locked_memory(system_of(machine), True).status == status
    assert check_locked_memory(system_of(machine), False).status == "skip"


def test_the_real_limit_is_read():
    assert re.fullmatch("[0-9]+|unlimited", System().field("self/limits", "Max locked memory"))


def test_each_gpu_is_shown_with_its_nic(machine, tmp_path):
    node = eight_by_eight(tmp_path, **{f"mlx5_{i}": {"state": "1: DOWN"} for i in range(2, 8)})
    gpus = [Gpu(node.gpus[index], False) for index in (1, 2, 7)]
    near, further, far = check_gpus(gpus, system_of(node))
    assert_finding(near, "ok", "uses mlx5_1:1, on its PCIe switch")
    assert_finding(further, "ok", "on its NUMA node")
    assert_finding(far, "warn", "another NUMA node")


def test_a_driver_with_no_gpu_is_suspect_unless_they_were_hidden(machine, monkeypatch):
    assert_finding(next(check_gpus([], system_of(machine))), "skip", "none")
    write(machine.dev, nvidiactl="")
    assert_finding(next(check_gpus([], system_of(machine))), "warn", "nvidia-smi")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_finding(next(check_gpus([], system_of(machine))), "skip", "CUDA_VISIBLE_DEVICES=''")


@pytest.mark.parametrize(
    ("module", "kernel", "dma_buf", "status", "text"),
    [
        ("nvidia_peermem", "5.4.0", False, "ok", "nvidia_peermem is loaded"),
        ("nvidia", "6.8.0-45-generic", True, "ok", "dma-buf"),
        ("nvidia", "5.4.0-200", True, "warn", "modprobe nvidia_peermem"),
        ("nvidia", "6.8.0", False, "warn", "modprobe nvidia_peermem"),
    ],
)
def test_peer_memory(machine, module, kernel, dma_buf, status, text):
    write(machine.sysfs / "module" / module, version="580")
    write(machine.procfs / "sys/kernel", osrelease=kernel)
    gpus = [Gpu("0000:1B:00.0", dma_buf)]
    assert_finding(check_peer_memory(gpus, system_of(machine), True), status, text)


@pytest.mark.parametrize(
    ("layer", "setting", "variables", "status", "text"),
    [
        ("InfiniBand", "auto", {}, "ok", "UCX"),
        ("InfiniBand", "auto", {"UCX_TLS": "rc_x,cuda"}, "ok", "UCX"),
        ("InfiniBand", "auto", {"UCX_TLS": "^rc,tcp"}, "ok", "UCX"),
        ("InfiniBand", "auto", {"UCX_TLS": "ud,tcp,cuda"}, "warn", "rules out RDMA"),
        ("InfiniBand", "auto", {"UCX_TLS": "^ib"}, "warn", "rules out RDMA"),
        ("InfiniBand", "auto", {"UCX_TLS": "rc,sm"}, "warn", "GPU memory"),
        ("InfiniBand", "auto", {"UCX_TLS": "^cuda_ipc"}, "warn", "direct copies"),
        ("InfiniBand", "auto", {"UCX_NET_DEVICES": "nic[0-3],lo"}, "ok", "UCX"),
        ("InfiniBand", "auto", {"UCX_NET_DEVICES": "lo, nic0:1"}, "warn", "names ' nic0:1'"),
        ("InfiniBand", "auto", {"UCX_NET_DEVICES": ""}, "warn", "allows no device"),
        ("InfiniBand", "LIBFABRIC", {}, "warn", "want UCX"),
        ("EFA", "auto", {"UCX_TLS": "tcp"}, "ok", "LIBFABRIC"),
        ("EFA", "UCX", {}, "warn", "EFA ports want LIBFABRIC"),
    ],
)
def test_the_backend_and_its_variables(
    machine, monkeypatch, layer, setting, variables, status, text
):
    monkeypatch.delenv("UCX_TLS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    (finding,) = check_backend(setting, [Port("nic0", 1, link_layer=layer)], True)
    assert_finding(finding, status, text)


@pytest.mark.parametrize(
    ("installed", "cuda", "check", "status", "text"),
    [
        ("", None, "torch", "skip", "only files"),
        ("torch=2.5.1", None, "torch", "fail", "2.6 or later"),
        ("torch=2.10.0a0+git1", None, "torch", "ok", "2.10"),
        ("torch=3.0.0", None, "torch", "warn", "newer"),
        ("torch=2.11.0 nixl_cu12=1.5.2", "13.0", "nixl", "warn", "-> install nixl-cu13"),
        ("torch=2.11.0 nixl_cu12=1.5.2 nixl_cu13=1.5.1", "13.0", "nixl", "ok", "cu13 1.5.1"),
        ("torch=2.11.0 nixl_cu13=1.5.2", None, "nixl", "ok", "cu13"),
        ("nixl_cu12=0.7.1", None, "nixl", "warn", "too old"),
        (f"vllm={versions.ENGINES['vllm']}+cu129", None, "vllm", "ok", "tested version"),
        ("sglang=0.5.0 verl=0.1", None, "sglang", "warn", "install sglang=="),
    ],
)
def test_versions_come_from_metadata(tmp_path, installed, cuda, check, status, text):
    write(tmp_path / "vllm-0.1.dist-info")
    for name, version in (package.split("=") for package in installed.split()):
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        write(tmp_path / f"{name}-{version}.dist-info", METADATA=metadata)
    write(tmp_path / "torch", **{"version.py": f"debug = False\ncuda: Optional[str] = {cuda!r}"})
    assert_finding(by_check(versions.check_versions([str(tmp_path)]))[check], status, text)


def test_the_doctor_s_versions_are_those_that_are_tested_and_documented():
    for name, version in versions.ENGINES.items():
        assert f"{name} {version}" in (ROOT / f"docs/{name}.md").read_text().lower()
    project = (ROOT / "pyproject.toml").read_text()
    assert f'"torch>={versions.OLDEST_TORCH}"' in project
    assert f'"nixl-cu12>={versions.OLDEST_NIXL};' in project
    assert f"torch=={versions.NEWEST_TESTED_TORCH}." in (ROOT / "requirements-dev.txt").read_text()
