"""Checkpoints at the origin, and one timed load by new processes that start together."""

import os
import secrets
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from benchmarks.storage import origin, page_cache
from benchmarks.swarm.lab import Failed, Host, build_lab
from benchmarks.swarm.nursery import Nursery
from benchmarks.swarm.rounds import gather, watching
from weightwire.cli.output import note
from weightwire.telemetry import format_bytes

ORIGIN = Host("origin", origin.ADDRESS, None)
COORDINATOR = Host("coordinator", "10.77.0.254", None)

_TINY_BYTES = 1 << 20
_PROCESS_BYTES = 100 << 20
_NOTICE_SECONDS = 0.2
_PATIENCE_SECONDS = 600


@contextmanager
def build_rig(folder, minio, loaders_python):
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="weightwire-", dir=folder))
        yield Rig(stack, Path(scratch), minio, loaders_python)


def _require_memory(nbytes):
    memory = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    if nbytes > int(memory["MemAvailable"].split()[0]) << 10:
        raise Failed(f"It needs {format_bytes(nbytes)} of free memory: pass a smaller --size")


class Rig:
    def __init__(self, stack, scratch, minio, loaders_python):
        self._stack, self._scratch, self._minio = stack, scratch, minio
        self._loaders_python, self._nurseries = loaders_python, {}
        self._tiny = self.upload(_TINY_BYTES, keep=True)

    @contextmanager
    def lab(self, *hosts, origin_host=ORIGIN):
        with build_lab([origin_host, COORDINATOR, *hosts]) as lab:
            origin.start(lab, origin_host, self._minio, self._scratch / "minio")
            yield lab

    def upload(self, size, keep=False):
        """With `keep`, the checkpoint is also in its `folder`."""
        began, folder = time.monotonic(), tempfile.mkdtemp(prefix="llama-", dir=self._scratch)
        with self.lab(), self._fork("writer", "Writer", ORIGIN) as writer:
            checkpoint = writer.call("begin_checkpoint", size, folder, keep)
            for file in checkpoint.files:
                writer.call("write", file)
        os.sync()  # Or writing back would compete with the first round.
        note(f"Wrote {format_bytes(checkpoint.nbytes)} in {time.monotonic() - began:.0f} s")
        return checkpoint

    def run_weightwire(self, lab, checkpoint, hosts, ranks=1, cold_disk=False, **settings):
        """A process for each of `hosts`. With `ranks`, they are the first ranks of one replica."""
        _require_memory(len(hosts) * (checkpoint.nbytes // ranks + _PROCESS_BYTES))
        with ExitStack() as stack:
            # It is new too, so that nothing is known of the checkpoint.
            coordinator = stack.enter_context(self._fork("ends", "Coordinator", COORDINATOR))
            token = secrets.token_hex(16)
            server = coordinator.call("serve", COORDINATOR.address, token)
            ends = [stack.enter_context(self._fork("ends", "Replica", host)) for host in hosts]
            for number, end in enumerate(ends):
                own = {"token": token, "name": f"reader{number}", "host": end.host.address}
                end.call("connect", server, settings | own)
            return self._time(lab, checkpoint, ends, ranks, cold_disk)

    def run_baseline(self, lab, checkpoint, kind, settings, cold_disk):
        """On the origin's host."""
        _require_memory(3 * checkpoint.nbytes)  # The destination, a download and buffers.
        with (
            tempfile.TemporaryDirectory(dir="/run") as downloads,  # The lab's own tmpfs.
            self._fork("baselines", kind, ORIGIN) as end,
        ):
            end.call("configure", downloads, settings)
            record = self._time(lab, checkpoint, [end], 1, cold_disk)
            return {"version": end.call("version"), **record}

    def _fork(self, module, kind, host):
        if module not in self._nurseries:
            python = [self._loaders_python] if module == "baselines" else []
            nursery = Nursery(f"benchmarks.storage.{module}", *python)
            self._nurseries[module] = self._stack.enter_context(closing(nursery))
        return self._nurseries[module].fork(kind, host)

    def _time(self, lab, checkpoint, ends, ranks, cold_disk):
        def allocate(wanted):
            uri = wanted.folder if cold_disk else wanted.uri
            for number, end in enumerate(ends):
                end.begin("allocate", wanted, uri, number % ranks, ranks)
            return [end.result() for end in ends]

        allocate(self._tiny)
        for end in ends:  # One at a time, so that none meets the peers of the timed load.
            end.call("warm_up")
        record = {"nbytes": checkpoint.nbytes, "wanted": allocate(checkpoint)}
        if cold_disk:
            page_cache.evict(f"{checkpoint.folder}/{file}" for file in checkpoint.files)

        start = time.monotonic() + _NOTICE_SECONDS
        for end in ends:
            end.begin("move_at", start)
        with watching(lab, record, start):
            moves = gather(ends, start + _PATIENCE_SECONDS, spins=False)

        for end in ends:
            if name := end.call("first_wrong_tensor"):
                raise Failed(f"{end.host.name} ended with WRONG BYTES in {name}")
        readers = [
            moves[end] | {moment: moves[end][moment] - start for moment in ("began", "ended")}
            for end in ends
        ]
        return {"seconds": max(reader["ended"] for reader in readers), **record, "readers": readers}
