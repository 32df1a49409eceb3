"""The jobs. Each run has new processes and a new coordinator, and compares every byte."""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

from benchmarks.swarm.lab import Failed
from benchmarks.swarm.nursery import HERE
from weightwire.telemetry import format_bytes

_BYTES_PER_READER = 32 * 10**6
_TENSORS_PER_STEP = 4
_STEPS_PER_CALL = 100


class Cost(NamedTuple):
    """CPU time and memory are sums over all the processes, the coordinator's too."""

    seconds: float
    cpu_seconds: float
    extra_bytes: int


class Fleet(ExitStack):
    def __init__(self, nursery):
        super().__init__()
        self._nursery = nursery

    def start(self, readers, *model, **settings):
        """One tiny pull first, for fixed costs would hide growth."""
        kinds = ["Coordinator", "Trainer", *["Reader"] * readers]
        self._ends = [self.enter_context(self._nursery.fork(kind, HERE)) for kind in kinds]
        coordinator, self.trainer, *self.readers = self._ends
        peers = self._ends[1:]
        _call_all(peers, "connect", coordinator.call("serve"), settings)
        _call_all(peers, "shape", *model)
        self.trainer.call("warm_up")
        _call_all(self.readers, "warm_up")
        _call_all(self.readers, "allocate")

    @contextmanager
    def metered(self):
        _call_all(self._ends, "start_meter")
        began = time.monotonic()
        yield
        seconds = time.monotonic() - began
        self.cost = Cost(seconds, *map(sum, zip(*_call_all(self._ends, "read_meter"), strict=True)))

    def publish_and_pull(self, *, shares_memory=False):
        self.trainer.call("allocate", shares_memory)
        with self.metered():
            self.trainer.call("publish")
            _call_all(self.readers, "pull")
        _call_all(self.readers, "compare")


def _call_all(ends, method, *args):
    for end in ends:
        end.begin(method, *args)
    return [end.result() for end in ends]


def _bytes(fleet, size):
    """Two copies would take all of a small machine, so only the reader has a whole one."""
    fleet.start(1, "dense", size, transport="tcp")
    fleet.publish_and_pull(shares_memory=True)


def _tensors(fleet, count):
    fleet.start(1, "experts", count, transport="tcp")
    fleet.publish_and_pull()


def _readers(fleet, count):
    fleet.start(count, "dense", _BYTES_PER_READER, transport="tcp")
    fleet.publish_and_pull()


def _versions(fleet, count, *, saves=False):
    """The steps of an RL run: publish, wait, pull, wait for the reader, release."""
    settings = {}
    if saves:  # In memory, as a disk's `fsync` would hide all else.
        settings["archive"] = fleet.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
    fleet.start(1, "steps", _TENSORS_PER_STEP, count, **settings)
    trainer, (reader,) = fleet.trainer, fleet.readers
    with fleet.metered():
        for start in range(0, count, _STEPS_PER_CALL):
            steps = range(count)[start : start + _STEPS_PER_CALL]
            trainer.begin("train", steps, saves)
            reader.call("follow", steps)
            trainer.result()
        listed = reader.call("list_versions")
    every = list(map(str, range(count)))
    if not listed or listed != (every if saves else every[-len(listed) :]):
        raise Failed("versions() does not give the last versions, in order")


class Job(NamedTuple):
    run: Callable
    size: int
    show: Callable
    least: int = 10


JOBS = {
    "bytes": Job(_bytes, 10**10, lambda size: f"A model of {format_bytes(size)}"),
    "tensors": Job(_tensors, 500_000, "{:,} tensors".format),
    # Their tenth must be enough to relay, and so to cost what each of many does.
    "readers": Job(_readers, 64, "{:,} readers".format, least=40),
    "versions": Job(_versions, 10_000, "{:,} versions".format),
    "archive": Job(partial(_versions, saves=True), 1000, "{:,} archived versions".format),
}
