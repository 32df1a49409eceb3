"""Each transport, tried by moving bytes between two processes on this machine."""

from collections.abc import Iterator

from weightwire.cli.doctor.end import NBYTES
from weightwire.cli.doctor.finding import Finding, Status
from weightwire.cli.doctor.siblings import Crashed, Siblings
from weightwire.errors import WeightwireError
from weightwire.settings import Settings
from weightwire.telemetry import format_bytes
from weightwire.transport import make_transports

# NIXL goes last, because UCX changes who may trace a process that has loaded it.
_FIXES = {
    "tcp": "allow connections on loopback, and leave some room in memory and in TMPDIR",
    "local": "follow the `ptrace` check",
    "auto": "mend the transport that it passed over, or name another in WEIGHTWIRE_TRANSPORT",
    "nixl": "follow the other checks, then try with no UCX_* and NIXL_* variables. "
    "WEIGHTWIRE_TRANSPORT=tcp does without NIXL",
}


def check_transports(
    siblings: Siblings, settings: Settings, device: str, has_rdma: bool
) -> Iterator[Finding]:
    transports = make_transports(settings)
    for name, fix in _FIXES.items():
        check, is_needed = f"transport {name}", name in ("tcp", settings.transport)
        if name in transports and (why := transports[name].why_unusable()):
            cause, _, way_out = why.partition(": ")
            if is_needed or (name == "nixl" and has_rdma and not settings.requires_tls):
                status: Status = "fail" if is_needed else "warn"
                yield Finding(check, status, cause, way_out or "unset WEIGHTWIRE_TRANSPORT")
            else:
                yield Finding(check, "skip", cause)
            continue
        siblings.take_complaint()
        try:
            moved = _move(siblings, name, device)
        except WeightwireError as error:
            # `auto` goes on after a transport that fails, but not after one that kills it.
            is_fatal = isinstance(error, Crashed) and has_rdma and settings.transport == "auto"
            detail = ". It printed: ".join(filter(None, (str(error), siblings.take_complaint())))
            yield Finding(check, "fail" if is_needed or is_fatal else "warn", detail, fix)
            continue
        detail = f"{format_bytes(NBYTES)} on {device} went between two processes"
        if name == "auto":
            detail += f", over {' and '.join(moved['used'])}"
        if moved["fallbacks"]:
            yield Finding(check, "warn", "; ".join((detail, *moved["fallbacks"])), fix)
        else:
            yield Finding(check, "ok", detail)


def check_device(siblings: Siblings, device: str) -> Finding | None:
    """Nothing if tensors can be made there. Otherwise every transport would fail for one cause."""
    try:
        siblings.call_both("prepare", device)
    except WeightwireError as error:
        detail = ". It printed: ".join(filter(None, (str(error), siblings.take_complaint())))
        fix = "install a torch that works on this device, or give another --device"
        return Finding("device", "fail", detail, fix)
    return None


def _move(siblings: Siblings, transport: str, device: str) -> dict[str, list[str]]:
    server = siblings.call("holder", "hold", transport, device)
    try:
        moved: dict[str, list[str]] = siblings.call("reader", "pull", server, transport, device)
    finally:
        siblings.call("holder", "release")  # If it has died, that is the error to tell of.
    return moved
