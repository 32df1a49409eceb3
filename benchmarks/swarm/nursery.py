"""Objects in processes on the lab's hosts, forked from one that has already imported torch."""

import importlib
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from types import SimpleNamespace

from benchmarks.swarm import kernel
from benchmarks.swarm.lab import Failed

ROOT = Path(__file__).parents[2]
HERE = SimpleNamespace(name="localhost")  # In place of a host, with no lab.
_CALL_SECONDS = 180


class End:
    """`begin` and `result` are the two halves of `call`."""

    def __init__(self, host, pipe, pid):
        self.host, self._pipe = host, pipe
        self._handle = os.pidfd_open(pid)  # Unlike a pid, it can never mean another process.

    def call(self, method, *args):
        self.begin(method, *args)
        return self.result()

    def begin(self, method, *args):
        with suppress(ConnectionError):  # `result` reports it.
            self._pipe.send((method, args))

    def result(self):
        if not self._pipe.poll(_CALL_SECONDS):
            raise Failed(f"{self.host.name} did not answer in {_CALL_SECONDS} s")
        try:
            error, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise Failed(f"{self.host.name} died, perhaps for lack of memory") from None
        if error:
            raise Failed(f"{self.host.name} raised {error}")
        return value

    def fileno(self):
        return self._pipe.fileno()

    def signal(self, number):
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._handle, number)

    def close(self):
        self.signal(signal.SIGKILL)
        select.select([self._handle], [], [], _CALL_SECONDS)  # Its memory is needed again.
        os.close(self._handle)
        self._pipe.close()


class Nursery:
    """Imports a module once, under any Python, and forks instances of its classes."""

    def __init__(self, module, python=sys.executable, env=None, quiet=False):
        self._what = f"{module} under {python}"
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        output = subprocess.DEVNULL if quiet else 2
        with theirs:
            self._process = subprocess.Popen(
                [python, "-P", "-m", __name__, module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(env or {}), "PYTHONPATH": f"{ROOT}:{ROOT / 'src'}"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=kernel.die_with_parent,
                process_group=0,  # Only the parent hears Ctrl-C.
            )

    @contextmanager
    def fork(self, name, host):
        ours, theirs = Pipe()
        pid = b""
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [f"{name} {host.name}".encode()], [theirs.fileno()])
            pid = self._socket.recv(32)
        if not pid:
            raise Failed(f"Could not import {self._what}")
        end = End(host, ours, int(pid))
        try:
            yield end
        finally:
            end.close()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._socket.close()


def _obey(kind, namespace, pipe):
    def report(_, error, trace):
        traceback.print_exception(error)
        pipe.send((f"{type(error).__name__}: {error}", None))
        os._exit(1)

    sys.excepthook = report
    kernel.die_with_parent()
    if namespace != HERE.name:
        kernel.enter(namespace)
    servant = kind()
    while True:
        try:
            method, args = pipe.recv()
        except (EOFError, ConnectionError):
            os._exit(0)
        pipe.send((None, getattr(servant, method)(*args)))


def _serve(module, parent):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, fds, _, _ = socket.recv_fds(parent, 256, 1)
        if not request:
            return
        name, namespace = request.decode().split()
        with Connection(fds[0]) as pipe:
            if not (pid := os.fork()):
                parent.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _obey(getattr(module, name), namespace, Connection(os.dup(pipe.fileno())))
        parent.send(str(pid).encode())


if __name__ == "__main__":
    _serve(importlib.import_module(sys.argv[1]), socket.socket(fileno=int(sys.argv[2])))
