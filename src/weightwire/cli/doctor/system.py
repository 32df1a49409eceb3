"""What the kernel says about this process. Tests point it at trees of their own."""

import re
from dataclasses import dataclass
from pathlib import Path

from weightwire.fabric.rdma.sysfs import text_of

CAP_IPC_LOCK, CAP_SYS_PTRACE = 14, 19


@dataclass(frozen=True)
class System:
    sysfs: Path = Path("/sys")
    dev: Path = Path("/dev")
    procfs: Path = Path("/proc")

    def field(self, file: str, label: str) -> str:
        """The first word after `label` in a file of /proc, or nothing."""
        found = re.search(rf"^{label}:?[ \t]+(\S+)", text_of(self.procfs / file), re.MULTILINE)
        return found[1] if found else ""

    def has_capability(self, bit: int) -> bool:
        return bool(int(self.field("self/status", "CapEff") or "0", 16) >> bit & 1)

    def in_user_namespace(self) -> bool:
        return text_of(self.procfs / "self/uid_map").split() not in ([], ["0", "0", "4294967295"])
