"""The limits that transfers are judged by: the same tensors, moved with no check at all."""

import ctypes
import socket
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from weightwire.cli.bench.device import Device
from weightwire.fabric.rdma.nics import ports_for
from weightwire.layout.blocks import batches
from weightwire.layout.columns import Ints
from weightwire.memory import syscalls
from weightwire.memory.buffers import MAX_SLOT_BYTES
from weightwire.memory.lanes import run_lanes, usable_cores
from weightwire.memory.regions import HOST
from weightwire.settings import Settings
from weightwire.transport.nixl_library import bindings
from weightwire.transport.nixl_registry import whole_pages
from weightwire.transport.nixl_wiring import Wiring

_BATCH = 1024


def memcpy(pairs: Sequence[tuple[int, int, int]]) -> None:
    move = ctypes.memmove
    for target, source, nbytes in pairs:
        move(target, source, nbytes)


def pump(call: Callable[[int, Ints], int], sockets: Sequence[socket.socket], runs: Ints) -> None:
    """Send or receive the runs, in equal shares over the sockets, 1,024 tensors to a call."""

    def share(sock: socket.socket, part: Ints) -> None:
        for start in range(0, len(part), _BATCH):
            batch = part[start : start + _BATCH]
            while len(batch):
                if not (moved := call(sock.fileno(), batch)):
                    raise ConnectionError("The other end of the benchmark has gone")
                batch = syscalls.skip(batch, moved)

    ends = np.cumsum(runs[:, 1])
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, len(sockets)) / len(sockets))
    with ThreadPoolExecutor(len(sockets)) as executor:
        list(executor.map(share, sockets, np.split(runs, cuts)))


def read_file(fd: int, position: int, runs: Ints) -> None:
    """Fill the runs from consecutive bytes of a file, with `preadv` on every core."""
    positions = position + np.cumsum(runs[:, 1]) - runs[:, 1]

    def read(batch: slice) -> None:
        syscalls.read_file(fd, runs[batch], int(positions[batch.start]))

    run_lanes(batches(runs[:, 1], MAX_SLOT_BYTES), read, usable_cores())


class BareNixl:
    """An agent with its memory registered and its peer loaded, so that only the read is timed."""

    def __init__(self, runs: Ints, settings: Settings, device: Device | None = None) -> None:
        self._nixl = nixl = bindings()
        self.device = HOST if device is None else device.index
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread, config.pthrDelay = True, False, 100_000
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        if settings.token or settings.insecure:  # A backend listens wherever it may send.
            wiring = Wiring.over(ports_for([]), settings.nixl_backend, loopback_only=False)
            self._agent.createBackend(wiring.backend, {})
        else:
            self._agent.createBackend("UCX", {"engine_config": "NET_DEVICES=lo"})
        if device is None or device.is_host:
            start, end = whole_pages(runs[:, 0], runs.sum(axis=1))
            spans = np.column_stack((start, end - start))
        else:
            spans = device.allocations_under(runs)
        self.register([self.describe(spans)])
        self._ours = nixl.nixlXferDList(*self._listed(runs, self.device))

    def describe(self, spans: Ints) -> Any:
        return self._nixl.nixlRegDList(*self._listed(spans, self.device))

    def register(self, descriptions: Sequence[Any]) -> None:
        register = self._agent.registerMem
        for description in descriptions:
            register(description)

    def close(self) -> None:
        del self._agent

    def metadata(self) -> str:
        return bytes(self._agent.getLocalMD()).hex()

    def meet(self, metadata: str, runs: Ints, device: int) -> None:
        self._peer = self._agent.loadRemoteMD(bytes.fromhex(metadata))
        self._theirs = self._nixl.nixlXferDList(*self._listed(runs, device))

    def read(self) -> None:
        handle = self._agent.createXferReq(
            self._nixl.NIXL_READ, self._ours, self._theirs, self._peer
        )
        status = self._agent.postXferReq(handle)
        while status == self._nixl.NIXL_IN_PROG:
            status = self._agent.getXferStatus(handle)
        self._agent.releaseXferReq(handle)

    def _listed(self, runs: Ints, device: int) -> tuple[Any, Any]:
        segment = self._nixl.DRAM_SEG if device == HOST else self._nixl.VRAM_SEG
        return segment, np.column_stack((runs, np.full(len(runs), max(device, 0)))).view(np.uint64)
