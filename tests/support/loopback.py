"""A network namespace with nothing but loopback, for programs that might dial out by themselves."""

import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import eventually


class Namespace:
    def __init__(self, keeper):
        self.keeper = keeper
        self.enter = ["nsenter", "-t", str(keeper), "-U", "-n", "--preserve-credentials"]

    def processes(self):
        """What runs inside, as pid to command. It finds even those that left their parent."""
        namespace, found = os.readlink(f"/proc/{self.keeper}/ns/net"), {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                if os.readlink(folder / "ns/net") == namespace:
                    found[int(folder.name)] = (folder / "cmdline").read_bytes()
        del found[self.keeper]
        return found

    def kill_processes(self):
        """Returns those that it found."""
        for pid in (found := self.processes()):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return found


@contextmanager
def loopback_only():
    command = ["unshare", "-rn", "sh", "-ec", "ip link set lo up; echo up; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        # Until then the keeper may be in this process's namespace, whose processes are not ours.
        assert keeper.stdout.readline() == b"up\n", "needs user namespaces and iproute2"
        namespace = Namespace(keeper.pid)
        try:
            yield namespace
        finally:
            # Again and again, because a process may fork between the listing and the signal.
            eventually(lambda: not namespace.kill_processes())
