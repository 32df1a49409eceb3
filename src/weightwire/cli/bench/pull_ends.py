"""The two processes of the `pull` suite. What each move delivered is compared afterwards.

Each has the model in a *place*, or in two: "host", and "device" if its command was given one.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

import weightwire as ww
from weightwire.cli.bench import limits, sockets
from weightwire.cli.bench.common import account, require_right_bytes, timed
from weightwire.cli.bench.device import Device, DeviceModel
from weightwire.cli.bench.models import Model
from weightwire.cli.pair.hosts import Servant
from weightwire.memory import syscalls
from weightwire.storage.reading.safetensors import read_header

_SMALL_ELEMENTS = 250_000


class _End(Servant):
    def build(self, name: str, shape: str, nbytes: int) -> dict[str, Any]:
        self._name, self._settings = name, self._site.settings()
        self._device = Device(self._site.device)
        self._host = Model(shape, nbytes)
        self._models: dict[str, Model | DeviceModel] = {"host": self._host}
        if self._site.device != "cpu":
            self._models["device"] = self._on_device = DeviceModel(self._host, self._device)
        self._holdings: dict[str, ww.Holding] = {}
        self._client = cache(self._connect)
        return {
            "nbytes": self._host.nbytes,
            "tensors": len(self._host.tensors),
            "device": self._device.title,
            "buffer_bytes": self._settings.buffer_bytes,
        }

    def start_watching_memory(self) -> None:
        self._device.start_watching_memory()
        self._resident = None
        with contextlib.suppress(OSError):  # A sandbox's kernel may keep no peak.
            Path("/proc/self/clear_refs").write_text("5")
            self._resident = _status_bytes("VmRSS")

    def peak_extra_memory(self) -> dict[str, int | None]:
        peak = _status_bytes("VmHWM")
        host = peak - self._resident if peak and self._resident else None
        return {"host": host, "device": self._device.peak_extra_memory()}

    def device_bytes_in_use(self) -> tuple[int, int] | None:
        return self._device.bytes_in_use()

    def _connect(self, transport: str, staging: str = "host") -> ww.Client:
        device = self._device.kind if staging == "device" else "cpu"
        return self._site.connect(transport, staging_device=device)

    def _bare_nixl(self, place: str) -> limits.BareNixl:
        device = self._device if place == "device" else None
        return limits.BareNixl(self._models[place].runs, self._settings, device)

    def _let_go(self) -> None:
        while self._holdings:
            self._holdings.popitem()[1].release()


class Sender(_End):
    _host_step = 0
    _door: sockets.Door | None = None
    _nixl: limits.BareNixl | None = None

    def advance(self, place: str, step: int) -> None:
        self._let_go()
        if place == "device":
            self._on_device.set_step(step)
        else:
            self._host.advance(step - self._host_step)
            self._host_step = step

    def publish(self, place: str, step: int) -> float:
        client, tensors = self._client("auto"), self._models[place].tensors

        def publish() -> None:
            self._holdings[place] = client.publish(self._name, str(step), tensors)

        return self._device.timed(publish)

    def publish_small(self, number: int) -> None:
        tensors = {"w": torch.full((_SMALL_ELEMENTS,), float(number))}
        self._client("auto").publish(f"{self._name}-small", str(number), tensors)

    def open_door(self) -> tuple[int, str]:
        patience = self._settings.dial_timeout
        self._door = self._door or sockets.Door(self._site.ip, self._site.other_ip, patience)
        return self._door.port, self._door.ticket

    def run_python_flat_out(self) -> None:
        """Keep this main thread busy until the receiver hangs up."""
        assert self._door is not None
        (sock,), done = self._door.admit(1), threading.Event()

        def wait() -> None:
            with contextlib.suppress(OSError), sock:
                sock.recv(1)
            done.set()

        threading.Thread(target=wait).start()
        while not done.is_set():
            sum(n * n for n in range(1000))

    def send_raw(self, streams: int) -> None:
        assert self._door is not None
        limits.pump(syscalls.send, admitted := self._door.admit(streams), self._host.runs)
        for sock in admitted:
            sock.close()

    def start_bare_nixl(self, place: str) -> tuple[str, list[Any], int]:
        self._nixl = self._bare_nixl(place)
        return self._nixl.metadata(), self._models[place].runs.tolist(), self._nixl.device

    def idle_share_of_a_core(self, seconds: float) -> float:
        self._nixl = None  # The baseline's progress thread is no part of a holder.
        used = time.process_time()
        time.sleep(seconds)
        return (time.process_time() - used) / seconds


class Receiver(_End):
    def prepare(self, shape: str, nbytes: int, with_file: bool) -> None:
        self._first = Model(shape, nbytes)  # The expected words, and what memcpy copies from.
        self._file = str(Path(self._site.folder, "model.safetensors"))
        if with_file:
            from safetensors.torch import save_file

            save_file(self._first.tensors, self._file)

    def pull(self, transport: str, place: str, step: int) -> dict[str, Any]:
        client, tensors = self._client(transport), self._models[place].tensors
        return self._move(lambda: client.pull(self._name, str(step), tensors), transport, place)

    def pull_from_busy_sender(self, door: list[Any], step: int) -> dict[str, Any]:
        with self._dial(door, 1)[0]:
            return self.pull("tcp", "host", step)

    def pull_small(self, number: int) -> float:
        client, into = self._client("auto"), {"w": torch.zeros(_SMALL_ELEMENTS)}
        seconds = timed(lambda: client.pull(f"{self._name}-small", str(number), into))
        require_right_bytes(bool((into["w"].numpy() == number).all()))
        return seconds

    def snapshot(self, staging: str, step: int) -> float:
        """It is then pulled back into the model, to be compared."""
        client, tensors = self._client("auto", staging), self._on_device.tensors
        name = f"{self._name}-snapshot-{staging}"

        def publish() -> None:
            self._holdings["snapshot"] = client.publish(name, str(step), tensors, copy=True)

        self._let_go()
        self._on_device.set_step(step)
        seconds = self._device.timed(publish)
        self._on_device.set_step(-1)
        client.pull(name, str(step), tensors, serve=False).release()
        self._let_go()
        return seconds

    def apply(self, staging: str, step: int) -> float:
        self._let_go()
        client, tensors = self._client("auto", staging), self._on_device.tensors
        with client.pull(self._name, str(step), tensors, staged=True) as holding:
            return self._device.timed(holding.apply)

    def copy_on_device(self, way: str) -> float:
        copies = {
            "each tensor": self._on_device.copy_each_tensor,
            "at once": self._on_device.copy_at_once,
            "from pinned": self._on_device.copy_from_pinned,
            "to pinned": self._on_device.copy_to_pinned,
        }
        return copies[way]()

    def load(self, place: str) -> dict[str, Any]:
        client, tensors = self._client("auto"), self._models[place].tensors
        return self._move(lambda: client.load(self._site.folder, tensors), "storage", place)

    def load_with_safetensors(self, place: str) -> float:
        from safetensors.torch import load_file

        def load() -> None:
            for name, tensor in load_file(self._file).items():
                tensors[name].copy_(tensor)

        tensors = self._models[place].tensors
        return self._device.timed(load)

    def read_bare_file(self) -> float:
        with open(self._file, "rb") as file:
            fd, size = file.fileno(), os.path.getsize(self._file)
            header = read_header(self._file, size, lambda at, end: os.pread(fd, end - at, at))
        tensors = (self._host.tensors[entry.name] for entry in header.entries)
        runs = np.array([(tensor.data_ptr(), tensor.nbytes) for tensor in tensors], dtype=np.int64)
        with open(self._file, "rb") as file:
            return timed(lambda: limits.read_file(file.fileno(), header.data_start, runs))

    def memcpy(self) -> float:
        pairs = np.column_stack((self._host.runs[:, 0], self._first.runs)).tolist()
        return timed(lambda: limits.memcpy(pairs))

    def receive_raw(self, door: list[Any], streams: int) -> float:
        self._let_go()
        dialled = self._dial(door, streams)
        seconds = timed(lambda: limits.pump(syscalls.receive, dialled, self._host.runs))
        for sock in dialled:
            sock.close()
        return seconds

    def start_bare_nixl(self, place: str, metadata: str, runs: list[Any], device: int) -> None:
        self._nixl = self._bare_nixl(place)
        self._nixl.meet(metadata, np.array(runs, dtype=np.int64), device)

    def read_bare_nixl(self) -> float:
        self._let_go()
        return self._device.timed(self._nixl.read)

    def spoil(self, place: str) -> None:
        """So that a move of the first step cannot pass its comparison by doing nothing."""
        self._let_go()
        if place == "device":
            self._on_device.set_step(-1)
        else:
            self._host.advance()

    def compare(self, place: str, step: int) -> None:
        if place == "device":
            require_right_bytes(self._on_device.is_at_step(step))
        else:
            require_right_bytes(self._host.is_at_step(step, self._first))

    def _move(self, verb: Callable[[], ww.Holding], transport: str, place: str) -> dict[str, Any]:
        def move() -> None:
            self._holdings[place] = verb()

        seconds, report = self._device.timed(move), self._holdings[place].report
        return {"seconds": seconds, **account(report, transport, self._host.nbytes)}

    def _dial(self, door: list[Any], streams: int) -> list[socket.socket]:
        (port, ticket), site = door, self._site
        patience = self._settings.dial_timeout
        return sockets.dial(site.ip, site.other_ip, port, ticket, streams, patience)


def _status_bytes(field: str) -> int | None:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next((int(line.split()[1]) << 10 for line in lines if line.startswith(field)), None)
