"""A pull over TLS, as a ratio to a bare Python TLS socket that moves the same bytes.

    python -m benchmarks.tls [--size 512MiB] [--rounds 5]

The bare socket is one blocking `ssl.SSLSocket` between the same two processes, with the same
certificates. It sends from one buffer and receives into one, and checks nothing. Every ratio is to
that socket between idle processes: a busy end, where a thread runs Python flat out, slows a bare
reader to a few megabytes a second, which would flatter any pull.
"""

import argparse
import hashlib
import os
import socket
import ssl
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch

import weightwire as ww
from benchmarks.rows import marked, say_table
from tests.support.certificates import Authority
from weightwire.cli.worker import Worker
from weightwire.settings import parse_size

TARGET = 0.8
TENSOR_BYTES = {"32 MiB": 32 << 20, "42 KiB": 42 << 10}
STATES = ("idle", "busy holder", "busy reader")


class End:
    """Either process. All its tensors are views of one buffer, with gaps so that none join."""

    def __init__(self, server: str, tls: dict[str, str], shape: str, nbytes: int) -> None:
        each = min(TENSOR_BYTES[shape], nbytes)
        self._rows = np.ones((nbytes // each, each + 64), np.uint8)[:, :each]
        self._flat = np.ones(self._rows.size, np.uint8)
        self._tensors = {f"w{i}": torch.from_numpy(row) for i, row in enumerate(self._rows)}
        self._client, self._tls = ww.connect(server, transport="tcp", **tls), tls
        self._model, self._idle = shape, threading.Event()

    def hold(self) -> int:
        """Returns the port of the bare socket."""
        self._flat[:] = np.frombuffer(np.random.default_rng(0).bytes(self._flat.size), np.uint8)
        self._rows[:] = self._flat.reshape(self._rows.shape)
        self._client.publish(self._model, "1", self._tensors)
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._send_bare, args=(listener,), daemon=True).start()
        return listener.getsockname()[1]

    def dial(self, port: int) -> None:
        context = ssl.create_default_context(cafile=self._tls["tls_ca"])
        sock = socket.create_connection(("127.0.0.1", port))
        self._bare = context.wrap_socket(sock, server_hostname="127.0.0.1")

    def bare(self) -> float:
        def receive() -> None:
            self._bare.sendall(b"!")
            view, at = self._flat.data, 0
            while at < len(view):
                if not (moved := self._bare.recv_into(view[at:])):
                    raise ww.Unavailable("The bare socket closed")
                at += moved

        return self._rate(receive)

    def pull(self) -> float:
        def pull() -> None:
            report = self._client.pull(self._model, "1", self._tensors, serve=False).report
            assert report.wire_bytes == self._flat.size, report

        self._rows[:] = 0
        return self._rate(pull)

    def set_busy(self, is_busy: bool) -> None:
        self._idle.set()
        if is_busy:
            self._idle = threading.Event()
            threading.Thread(target=_spin, args=(self._idle,), daemon=True).start()

    def digests(self) -> list[str]:
        return [hashlib.sha256(each.tobytes()).hexdigest() for each in (self._rows, self._flat)]

    def _rate(self, move: Callable[[], None]) -> float:
        began = time.perf_counter()
        move()
        return self._flat.size / (time.perf_counter() - began)

    def _send_bare(self, listener: socket.socket) -> None:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(self._tls["tls_cert"], self._tls["tls_key"])
        with listener, context.wrap_socket(listener.accept()[0], server_side=True) as sock:
            while sock.recv(1):
                sock.sendall(self._flat.data)


def _spin(idle: threading.Event) -> None:
    while not idle.is_set():
        sum(range(100))


def measure(
    server: str, tls: dict[str, str], shape: str, nbytes: int, rounds: int
) -> Iterator[list[str]]:
    arguments = {"server": server, "tls": tls, "shape": shape, "nbytes": nbytes}
    paths = filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
    start = partial(Worker, "benchmarks.tls:End", env={"PYTHONPATH": os.pathsep.join(paths)})
    with start(arguments=arguments) as holder, start(arguments=arguments) as reader:
        reader.call("dial", holder.call("hold"))
        reader.call("bare"), reader.call("pull")  # These connect, and fetch the manifest.
        rates: dict[str, list[float]] = {case: [] for case in ("bare", *STATES)}
        for _ in range(rounds):
            rates["bare"].append(reader.call("bare"))
            for state, busy in zip(STATES, ([], [holder], [reader]), strict=True):
                for end in busy:
                    end.call("set_busy", True)
                rates[state].append(reader.call("pull"))
                for end in busy:
                    end.call("set_busy", False)
        if len({*holder.call("digests"), *reader.call("digests")}) != 1:
            raise SystemExit("Other bytes arrived than were sent")
    for case, figures in rates.items():
        ratios = sorted(ours / bare for ours, bare in zip(figures, rates["bare"], strict=True))
        usual, is_judged = statistics.median(ratios), case == "idle"
        ratio = f"{usual:.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        ratio = marked(ratio, usual >= TARGET or not is_judged)
        cells = ("bare socket", "") if case == "bare" else (f"pull, {case}", ratio)
        rate, target = statistics.median(figures) / 1e9, f"At least {TARGET}" * is_judged
        yield [shape, cells[0], f"{rate:.2f}", cells[1], target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", type=parse_size, default="512MiB")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    if given.size < 1 or given.rounds < 1:
        parser.error("--size and --rounds must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        tls = Authority(Path(folder)).settings(mutual=True)
        with ww.serve(**tls) as coordinator:
            rows = [
                row
                for shape in TENSOR_BYTES
                for row in measure(coordinator.address, tls, shape, given.size, given.rounds)
            ]
    say_table(["Tensors of", "Case", "GB/s", "Ratio to the bare socket", "Target"], rows)
    print(f"- {ssl.OPENSSL_VERSION}. Medians, with the range of the ratio within a round.")


if __name__ == "__main__":
    main()
