"""Runs every case once in each round, so that a machine whose speed drifts treats all alike."""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from weightwire.cli.bench.table import say_results
from weightwire.cli.output import note, say_json
from weightwire.cli.worker import Worker
from weightwire.client import serve
from weightwire.errors import InvalidInput
from weightwire.settings import parse_size
from weightwire.transport.nixl_agent import installed_package

SHAPES = ("dense", "moe")

Cases = Mapping[str, Callable[[], float]]
"""Each case moves the model once, and returns the seconds that this took."""
Peers = Callable[[str, int], AbstractContextManager[Cases]]
"""Given a shape and a size, more cases to interleave."""

_SMALL_PULLS = 21
_IDLE_SECONDS = 5.0


def run_bench(
    shapes: Sequence[str] | None, size: str, rounds: int, as_json: bool, peers: Peers | None = None
) -> None:
    if sys.platform != "linux" or not all(map(importlib.util.find_spec, ("torch", "safetensors"))):
        raise InvalidInput("`bench` needs Linux, torch and safetensors: install the `bench` extra")
    if unknown := set(shapes or ()) - set(SHAPES):
        raise InvalidInput(f"There is no shape {unknown.pop()!r}: choose {' or '.join(SHAPES)}")
    try:
        nbytes = parse_size(size)
    except ValueError as error:
        raise InvalidInput(f"--size {size!r} is invalid: {error}") from None
    if installed_package() is None:
        note("NIXL is not installed, so its cases are left out.")

    results = {
        "shapes": {shape: _measure(shape, nbytes, rounds, peers) for shape in shapes or SHAPES},
        "help_seconds": statistics.median(_time_help() for _ in range(5)),
    }
    if as_json:
        say_json(results)
    else:
        say_results(results)


def _measure(shape: str, nbytes: int, rounds: int, peers: Peers | None) -> dict[str, Any]:
    with (
        serve(store="sqlite://") as coordinator,
        tempfile.TemporaryDirectory() as folder,
        Worker("weightwire.cli.bench.ends:Sender") as sender,
        Worker("weightwire.cli.bench.ends:Receiver") as receiver,
        peers(shape, nbytes) if peers else nullcontext({}) as more,
    ):
        for end in (sender, receiver):
            end.begin("build", coordinator.address, shape, nbytes)
        result, _ = sender.result(), receiver.result()
        pair = _Pair(sender, receiver, receiver.call("prepare", shape, nbytes, folder))
        cases = {**pair.cases(), **more}
        seconds = defaultdict(list)
        for number in range(rounds + 1):
            note(f"{shape}: " + (f"round {number} of {rounds}" if number else "first moves"))
            for name, case in cases.items():
                seconds[name].append(case())
        return {
            **result,
            "first_seconds": {name: times[0] for name, times in seconds.items()},
            "seconds": {name: times[1:] for name, times in seconds.items()},
            "first_publish_seconds": pair.publish_seconds[0],
            "publish_seconds": statistics.median(pair.publish_seconds[1:]),
            "peak_extra_bytes": pair.peak_extra_bytes,
            "idle_share_of_a_core": pair.idle_holder(),
            "small_pull_seconds": statistics.median(
                map(pair.small_pull, range(1, _SMALL_PULLS + 1))
            ),
        }


class _Pair:
    def __init__(self, sender: Worker, receiver: Worker, port: int) -> None:
        self._sender, self._receiver, self._port = sender, receiver, port
        self.publish_seconds: list[float] = []
        self.peak_extra_bytes: dict[str, dict[str, int]] = {"sender": {}, "receiver": {}}

    def cases(self) -> Cases:
        cases: dict[str, Callable[[], float]] = {
            "local": partial(self._pull, "local"),
            "memcpy": partial(self._from_first_step, "memcpy"),
            "tcp": partial(self._pull, "tcp"),
            "raw socket": partial(self._raw, 1),
            "4 raw sockets": partial(self._raw, 4),
            "tcp, busy sender": self._pull_from_busy_sender,
            "load": partial(self._from_first_step, "load"),
            "safetensors": partial(self._from_first_step, "load_with_safetensors"),
            "bare preadv": partial(self._from_first_step, "read_bare_file"),
        }
        if installed_package() is not None:
            self._receiver.call("start_bare_nixl", *self._sender.call("start_bare_nixl"))
            cases |= {"nixl": partial(self._pull, "nixl"), "bare NIXL": self._bare_nixl}
        return cases

    def idle_holder(self) -> float:
        self._sender.call("advance")
        self._sender.call("publish")
        return float(self._sender.call("idle_share_of_a_core", _IDLE_SECONDS))

    def small_pull(self, number: int) -> float:
        self._sender.call("publish_small", number)
        return float(self._receiver.call("pull_small", number))

    def _pull(self, transport: str) -> float:
        ends = {"sender": self._sender, "receiver": self._receiver}
        step = self._sender.call("advance")
        for end in ends.values():
            end.call("start_watching_memory")
        self.publish_seconds.append(self._sender.call("publish"))
        seconds = self._receiver.call("pull", transport, step)
        for side, end in ends.items():
            peaks = self.peak_extra_bytes[side]
            peaks[transport] = max(peaks.get(transport, 0), end.call("peak_extra_memory"))
        return self._compared(seconds, step)

    def _pull_from_busy_sender(self) -> float:
        step = self._sender.call("advance")
        self._sender.call("publish")
        return self._together(
            ["run_python_flat_out", self._port], ["pull_from_busy_sender", step], step
        )

    def _raw(self, streams: int) -> float:
        step = self._sender.call("advance")
        return self._together(["send_raw", self._port, streams], ["receive_raw", streams], step)

    def _bare_nixl(self) -> float:
        step = self._sender.call("advance")
        return self._compared(self._receiver.call("read_bare_nixl"), step)

    def _from_first_step(self, method: str) -> float:
        return self._compared(self._receiver.call(method), 0)

    def _together(self, sending: list[Any], receiving: list[Any], step: int) -> float:
        self._sender.begin(*sending)
        seconds = self._receiver.call(*receiving)
        self._sender.result()
        return self._compared(seconds, step)

    def _compared(self, seconds: float, step: int) -> float:
        self._receiver.call("compare", step)
        return seconds


def _time_help() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "weightwire", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began
