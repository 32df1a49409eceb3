"""Whether one process may read another's memory, which `local` needs, and if not, why."""

from weightwire.cli.doctor.finding import Finding
from weightwire.cli.doctor.siblings import Crashed, Siblings
from weightwire.cli.doctor.system import CAP_SYS_PTRACE, System
from weightwire.fabric.rdma.sysfs import text_of

_ADD_CAPABILITY = "give readers CAP_SYS_PTRACE (`--cap-add SYS_PTRACE` in Docker)"


def check_ptrace(siblings: Siblings, system: System) -> Finding:
    try:
        refusal = siblings.call("reader", "read_word", *siblings.call("holder", "show_word"))
    except Crashed as error:  # A seccomp filter may kill the caller.
        refusal = str(error)
    if not refusal:
        return Finding("ptrace", "ok", "A process can read its sibling's memory")
    cause, fix = _explain(system)
    return Finding("ptrace", "warn", f"process_vm_readv failed ({refusal}): {cause}", fix)


def _explain(system: System) -> tuple[str, str]:
    scope = text_of(system.procfs / "sys/kernel/yama/ptrace_scope")
    setting = f"kernel.yama.ptrace_scope is {scope}"
    if scope == "3":
        return setting, "set it to 0 in /etc/sysctl.d and reboot, as nothing else lowers it from 3"
    if scope in ("1", "2") and not system.has_capability(CAP_SYS_PTRACE):
        return setting, f"run `sysctl kernel.yama.ptrace_scope=0` on the host, or {_ADD_CAPABILITY}"
    if system.field("self/status", "Seccomp") == "2":
        fix = f"allow process_vm_readv in the seccomp profile, or {_ADD_CAPABILITY}"
        return "a seccomp filter is on", fix
    return (
        "neither Yama nor seccomp is the cause",
        "allow ptrace in the AppArmor or SELinux policy, or in the sandbox, or make do with `tcp`",
    )
