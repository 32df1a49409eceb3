"""A host that a test may make strange: mounts and a network of its own, with only loopback."""

import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.loopback import Namespace
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[3]
NOBODY = 65534
IS_ROOT = os.geteuid() == 0


@contextmanager
def strange_host(*steps):
    """Yields the words that run a command there, after these lines of shell."""
    script = "\n".join(["ip link set lo up", *steps, "echo up", "exec cat"])
    command = ["unshare", "-mn" if IS_ROOT else "-rmn", "sh", "-ec", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        assert keeper.stdout.readline() == b"up\n", "needs namespaces and iproute2"
        user = [] if IS_ROOT else ["-U", "--preserve-credentials"]
        try:
            yield ["nsenter", "-t", str(keeper.pid), "-m", "-n", *user]
        finally:
            eventually(lambda: not Namespace(keeper.pid).kill_processes())


def as_nobody():
    """The words that run a command with another uid and no capability."""
    if IS_ROOT:
        return ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]


def showing_python(stash):
    """Steps for a Python or a checkout below a closed folder, such as /root.

    On that host alone, an empty folder covers it, with nothing inside but what is needed.
    """
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)})
    needed = [path for path in needed if not any(map(path.parents.__contains__, needed))]
    hidden = {}
    for path in needed if IS_ROOT else []:
        if closed := [above for above in path.parents if not above.stat().st_mode & 0o001]:
            hidden[path] = closed[-1]
    steps = [("mount", "-m", "--rbind", path, f"{stash}{path}") for path in hidden]
    steps += [("mount", "-t", "tmpfs", "-o", "mode=755", "none", top) for top in {*hidden.values()}]
    steps += [("mount", "-m", "--rbind", f"{stash}{path}", path) for path in hidden]
    return [shlex.join(map(str, step)) for step in steps]
