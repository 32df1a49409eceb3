"""Workers that are forked from one process that has imported torch, which takes each seconds."""

import multiprocessing
import os
import socket
import subprocess

from weightwire.cli import worker

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [f"tests.support.{name}" for name in ("forks", "peer", "devices", "layouts", "sharding")]
)


class ForkedWorker(worker.Worker):
    """It has the variables of this moment, but libraries have read theirs long before."""

    def __init__(self, target):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = _Child(target, dict(os.environ), theirs)
            self._pipe, self._fd = ours.makefile("rwb"), ours.fileno()
        self._target = target


class _Child:
    """As much of `Popen` as the tests use."""

    def __init__(self, *arguments):
        self._process = _context.Process(target=_obey, args=arguments)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _obey(target, variables, connection):
    os.environ.clear()
    os.environ.update(variables)
    worker._obey(target, {}, connection.detach())
