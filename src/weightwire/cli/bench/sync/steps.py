"""A training step's weights, from FSDP2 trainers to tensor-parallel readers, by each method."""

import os
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from weightwire.cli.bench.rounds import take_turns
from weightwire.cli.output import note
from weightwire.cli.worker import Worker, call_all, results_of
from weightwire.client import serve

TRAINERS = 4
READERS = 2
TRANSPORTS = ("local", "tcp")
BASELINES = ("checkpoint", "broadcast")

_NOTICE_SECONDS = 0.05  # For every rank to hear when the step starts.
_RAM_FOLDER = "/dev/shm"
_FILE_BYTES_PER_BYTE = 1.5  # Each shard in a checkpoint is a zip file of its own.
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}  # torchrun sets the second.


def measure(shape: str, nbytes: int, rounds: int) -> dict[str, Any]:
    in_ram = _has_room(_RAM_FOLDER, _FILE_BYTES_PER_BYTE * nbytes)
    with ExitStack() as stack:
        coordinator = stack.enter_context(serve(store="sqlite://"))
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(dir=_RAM_FOLDER if in_ram else None)
        )

        def start(kind: str, count: int) -> list[Worker]:
            target = f"weightwire.cli.bench.sync.ranks:{kind}"
            return [stack.enter_context(Worker(target, env=_ENVIRONMENT)) for _ in range(count)]

        note(f"{shape}: sharding the model")
        job = _Job(start("Trainer", TRAINERS), start("Reader", READERS))
        sizes = job.build(coordinator.address, folder, shape, nbytes)
        cases = {method: partial(job.move, method) for method in (*TRANSPORTS, *BASELINES)}
        seconds = take_turns(shape, cases, rounds)
        job.finish()
    return {
        **sizes,
        **seconds,
        "checkpoint_in_ram": in_ram,
        "first_stages": {way: job.stages[way][0] for way in TRANSPORTS},
        "stages": {way: job.stages[way][1:] for way in TRANSPORTS},
        "first_loopback_bytes": {method: each[0] for method, each in job.loopback_bytes.items()},
        "loopback_bytes": {method: each[1:] for method, each in job.loopback_bytes.items()},
    }


class _Job:
    def __init__(self, trainers: list[Worker], readers: list[Worker]) -> None:
        self._trainers, self._readers, self._everyone = trainers, readers, trainers + readers
        self._step = 0
        self.stages: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self.loopback_bytes: dict[str, list[int]] = defaultdict(list)

    def build(self, server: str, folder: str, shape: str, nbytes: int) -> dict[str, int]:
        for side in (self._trainers, self._readers):
            for rank, worker in enumerate(side):
                worker.begin("build", server, folder, shape, nbytes, rank)
        held, kept = _by_side(results_of(self._everyone))
        return {
            "tensors": held[0]["tensors"],
            "nbytes": sum(rank["nbytes"] for rank in held),
            "kept_bytes": sum(rank["nbytes"] for rank in kept),
        }

    def move(self, method: str) -> float:
        self._step += 1
        call_all(self._trainers, "advance")
        counted, start = _loopback_bytes(), time.monotonic() + _NOTICE_SECONDS
        sent, received = _by_side(call_all(self._everyone, "move", method, self._step, start))
        self.loopback_bytes[method].append(_loopback_bytes() - counted)
        call_all(self._readers, "compare", method, self._step)
        self._trainers[0].call("remove_checkpoint")

        last = max(received, key=lambda rank: rank["ended"])
        self.stages[method].append({"trainer": sent[0]["stages"], "reader": last["stages"]})
        return float(last["ended"] - min(rank["began"] for rank in sent + received))

    def finish(self) -> None:
        call_all(self._everyone, "finish")


def _by_side(results: list[Any]) -> tuple[list[Any], list[Any]]:
    return results[:TRAINERS], results[TRAINERS:]


def _loopback_bytes() -> int:
    """The kernel's count of every packet, headers included. Other programs can only add to it."""
    rows = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    return next(int(counts.split()[0]) for name, _, counts in rows if name.strip() == "lo")


def _has_room(folder: str, nbytes: float) -> bool:
    return os.access(folder, os.W_OK) and shutil.disk_usage(folder).free >= nbytes
