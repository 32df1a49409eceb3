"""A real `weightwire serve` at default settings, on a real store, and what both spend."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.support.commands import COMMAND

STORES = ("memory", "sqlite", "redis", "kubernetes")


class Spent(NamedTuple):
    seconds: float
    cpu: float
    store_cpu: float
    api_requests: float

    def since(self, earlier):
        return Spent(*(now - then for now, then in zip(self, earlier, strict=True)))


class Rig(NamedTuple):
    address: str
    pid: int
    store_pids: list[int]
    kubernetes: object

    def api_requests(self):
        """By the API server's own count."""
        if self.kubernetes is None:
            return 0
        return sum(
            float(line.rpartition(" ")[2])
            for line in self.kubernetes.request("GET", "/metrics").splitlines()
            if line.startswith("apiserver_request_total{") and 'group="weightwire.dev"' in line
        )

    def spent(self, api_requests=0):
        stores = sum(map(_cpu_seconds, self.store_pids))
        return Spent(time.monotonic(), _cpu_seconds(self.pid), stores, api_requests)


def _cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def coordinator_on(store):
    theirs = ("WEIGHTWIRE_", "MX_", "MODEL_EXPRESS_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    with ExitStack() as stack:
        url, servers, kubernetes = "memory://", [], None
        if store == "sqlite":
            url = f"sqlite://{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"
        elif store == "redis":
            from tests.support.cluster import run_valkey

            valkey = stack.enter_context(run_valkey())
            url, servers = valkey.url, [valkey.program]
        elif store == "kubernetes":
            from tests.support.cluster import run_kubernetes

            kubernetes = stack.enter_context(run_kubernetes())
            url, servers = kubernetes.store_url(), [kubernetes.apiserver, kubernetes.etcd]
            env |= kubernetes.env
        command = [*COMMAND, "serve", "--listen", "127.0.0.1:0", "--store", url, "--json"]
        process = stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
        stack.callback(process.kill)
        if not (ready := process.stdout.readline()):
            raise SystemExit(f"The coordinator did not start on {store}")
        pids = [server.process.pid for server in servers]
        yield Rig(json.loads(ready)["address"], process.pid, pids, kubernetes)
