"""Runs the checks in order, and prints each finding as it is made."""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from itertools import chain

from weightwire.cli.doctor.backend import check_backend
from weightwire.cli.doctor.crossing import check_crossings
from weightwire.cli.doctor.finding import Finding
from weightwire.cli.doctor.gpus import Gpu, check_gpus, check_peer_memory
from weightwire.cli.doctor.network import check_network
from weightwire.cli.doctor.ptrace import check_ptrace
from weightwire.cli.doctor.rdma import check_locked_memory, check_ports
from weightwire.cli.doctor.siblings import two_siblings
from weightwire.cli.doctor.system import System
from weightwire.cli.doctor.transports import check_device, check_transports
from weightwire.cli.doctor.variables import check_variables
from weightwire.cli.doctor.versions import check_versions
from weightwire.cli.output import say, say_json
from weightwire.errors import InvalidInput, WeightwireError
from weightwire.fabric.rdma.nics import rdma_ports
from weightwire.settings import Settings, parse_device

_CHECK_COLUMNS = 15


def run_doctor(
    server: str | None,
    as_json: bool,
    *,
    listen: str | None,
    peer: str | None,
    device: str,
    insecure: bool | None,
) -> None:
    """Exits with status 1 if a check fails."""
    settings = Settings.gather(arguments := {"server": server, "insecure": insecure})
    try:
        device = parse_device(device)
    except ValueError as error:
        raise InvalidInput(f"--device {device!r} is invalid: {error}") from None
    # First, because the other host waits for only so long, and this machine's checks may hang.
    alone = listen is None and peer is None
    crossings = [] if alone else check_crossings(listen, peer, device, insecure)
    findings = []
    machine = _check_machine(settings, device, System())
    for finding in chain(check_variables(arguments), machine, crossings):
        findings.append(finding)
        if not as_json:
            _say_finding(finding)
    counts = Counter(finding.status for finding in findings)
    if as_json:
        say_json({"ok": not counts["fail"], "findings": list(map(asdict, findings))})
    else:
        say(f"{counts['ok']} passed, {counts['warn']} warned, {counts['fail']} failed.")
    if counts["fail"]:
        sys.exit(1)


def _check_machine(settings: Settings, device: str, system: System) -> Iterator[Finding]:
    with two_siblings(settings) as siblings:
        yield from check_network(settings)
        yield from check_versions(sys.path)
        ports = rdma_ports(system.sysfs, system.dev)
        has_rdma = any(not port.left_out for port in ports)
        yield check_ports(ports)
        yield check_locked_memory(system, has_rdma)
        try:
            gpus = [Gpu(*facts) for facts in siblings.call("holder", "gpus")]
        except WeightwireError as error:
            gpus = []
            fix = "check that `nvidia-smi` works, and the kernel's log for Xid errors"
            yield Finding("gpu", "fail", f"CUDA could not list the GPUs. {error}", fix)
        else:
            yield from check_gpus(gpus, system)
        yield check_peer_memory(gpus, system, has_rdma)
        yield from check_backend(settings.nixl_backend, ports, bool(gpus))
        yield check_ptrace(siblings, system)
        if unusable := check_device(siblings, device):
            yield unusable
        else:
            yield from check_transports(siblings, settings, device, has_rdma)


def _say_finding(finding: Finding) -> None:
    check = finding.check.ljust(_CHECK_COLUMNS)
    say(f"{finding.status:<4}  {check}  {finding.detail}")
    if finding.fix:
        say(f"{'':<4}  {'':<{len(check)}}  Fix: {finding.fix}")
