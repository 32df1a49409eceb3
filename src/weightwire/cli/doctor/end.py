"""One of the doctor's two child processes. It does whatever might crash or hang."""

import ctypes
import importlib.util
import os
import random
import resource
import secrets
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import weightwire as ww
from weightwire.coordinator.server import serve_privately
from weightwire.errors import InvalidInput, TransferFailed
from weightwire.memory import driver, syscalls

NBYTES = 8_000_000
FOLDER_VARIABLE, LOG_VARIABLE = "DOCTOR_FOLDER", "DOCTOR_LOG"
_MODEL, _NAME = "doctor", "bytes"
_TIMEOUT_SECONDS = 10


class End:
    def __init__(self) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self._held = ExitStack()
        self._word = ctypes.create_string_buffer(secrets.token_hex(8).encode())
        self._folder = Path(os.environ[FOLDER_VARIABLE])
        with open(os.environ[LOG_VARIABLE], "ab") as file:  # For whatever libraries print.
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)

    def gpus(self) -> list[tuple[str, bool]]:
        """The bus id of each, and whether it has dma-buf."""
        return [(bus, driver.supports_dma_buf(i)) for i, bus in enumerate(driver.bus_ids())]

    def show_word(self) -> tuple[int, int, str]:
        return os.getpid(), ctypes.addressof(self._word), self._word.value.decode()

    def read_word(self, pid: int, address: int, word: str) -> str:
        """Why another process's memory cannot be read, or nothing if it can."""
        if not syscalls.CAN_READ_PROCESSES:
            return "this system does not have it"
        copy = ctypes.create_string_buffer(len(word))
        ours, theirs = (np.array([[at, len(word)]]) for at in (ctypes.addressof(copy), address))
        try:
            syscalls.read_process(pid, ours, theirs)
        except OSError as error:
            return str(error.strerror)
        return "" if copy.raw == word.encode() else "it returned other bytes"

    def prepare(self, device: str) -> None:
        if _uses_tensors(device):
            _tensor(b"\0", device)

    def hold(self, transport: str, device: str) -> str:
        """Returns the address of a coordinator that lists the bytes."""
        self.release()
        server = self._held.enter_context(serve_privately()).address
        client = self._held.enter_context(_connect(server, transport, "holder"))
        if _uses_tensors(device):
            client.publish(_MODEL, transport, {_NAME: _tensor(_payload(transport), device)})
        else:
            (self._folder / transport).mkdir()
            (self._folder / transport / _NAME).write_bytes(_payload(transport))
            client.publish(_MODEL, transport, self._folder / transport)
        return server

    def pull(self, server: str, transport: str, device: str) -> dict[str, list[str]]:
        with _connect(server, transport, "reader") as client:
            if _uses_tensors(device):
                tensor = _tensor(bytes(NBYTES), device)
                report = client.pull(_MODEL, transport, {_NAME: tensor}, serve=False).report
                arrived = tensor.cpu().numpy().tobytes()
            else:
                report = client.pull(
                    _MODEL, transport, self._folder / transport, serve=False
                ).report
                arrived = (self._folder / transport / _NAME).read_bytes()
        if arrived != _payload(transport):
            raise TransferFailed("Other bytes arrived than were sent", True)
        used = sorted({source.transport for source in report.sources})
        return {"used": used, "fallbacks": list(report.fallbacks)}

    def release(self) -> None:
        self._held.close()


def _connect(server: str, transport: str, name: str) -> "ww.Client":
    return ww.connect(server, transport=transport, name=name, timeout=_TIMEOUT_SECONDS)


def _payload(seed: str) -> bytes:
    return random.Random(seed).randbytes(NBYTES)


def _uses_tensors(device: str) -> bool:
    """Whoever has torch moves tensors, and its version decides which NIXL is loaded."""
    has_torch = importlib.util.find_spec("torch") is not None
    if device != "cpu" and not has_torch:
        raise InvalidInput(f"The device {device} needs torch")
    return has_torch


def _tensor(data: bytes, device: str) -> Any:
    import torch

    try:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        raise InvalidInput(f"torch cannot use {device} ({str(error).splitlines()[0]})") from None
