"""A gloo job on loopback, in which the test's own process is rank 0."""

import importlib
import os
import tempfile
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

import weightwire as ww
from weightwire.cli.worker import Worker

WORLD_SIZE = 4
PATIENCE = 100  # Seconds. Only a failure waits this long.


class Rank:
    def join(self, store, rank, server):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            dist.init_process_group(
                "gloo",
                store=dist.FileStore(store, WORLD_SIZE),
                rank=rank,
                world_size=WORLD_SIZE,
                timeout=timedelta(seconds=PATIENCE),
            )
        self.client = ww.connect(server, timeout=PATIENCE, stall_timeout=PATIENCE)

    def run(self, module, function, *args, **kwargs):
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):  # New groups read it too.
            return getattr(importlib.import_module(module), function)(self.client, *args, **kwargs)


class Job:
    """Starts when first used, and again after a failure, which leaves the ranks out of step."""

    def __init__(self, server):
        self._server = server
        self._workers = []

    def run(self, function, *args, **kwargs):
        """Call `function(client, ...)` on every rank, and list the results."""
        call = (function.__module__, function.__name__, *args)
        results = None
        try:
            if not self._workers:
                self._start()
            for worker in self._workers:
                worker.begin("run", *call, **kwargs)
            results = [self._own.run(*call, **kwargs), *(w.result() for w in self._workers)]
        finally:
            if results is None:
                self.close()
        return results

    def close(self):
        if not self._workers:
            return
        for worker in self._workers:
            worker.process.kill()
            worker.close()
        self._workers = []
        if dist.is_initialized():
            self._own.client.close()
            dist.destroy_process_group()
        self._folder.cleanup()

    def _start(self):
        self._folder, self._own = tempfile.TemporaryDirectory(), Rank()
        store = f"{self._folder.name}/store"
        for rank in range(1, WORLD_SIZE):
            self._workers.append(worker := Worker(f"{__name__}:Rank"))
            worker.begin("join", store, rank, self._server)
        self._own.join(store, 0, self._server)
        for worker in self._workers:
            worker.result()
