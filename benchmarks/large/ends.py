"""The processes, which use only the public API. Every word of a model follows from its place."""

import resource
from pathlib import Path

import numpy as np
import torch

import weightwire as ww
import weightwire.client  # Imported here, so that the forks share it.
from weightwire.cli.bench.models import shapes_of

_MODEL, _WARM_UP = "large", "warm-up"
_EXPERT, _STEP = (16, 32), (64, 32)
_SHIFT = 33  # Words between the starts of two tensors, or steps, in the noise.
_COMPARED_WORDS = 1 << 20


class Process:
    def start_meter(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._resident, self._cpu = _status_bytes("VmRSS"), _cpu_seconds()

    def read_meter(self):
        return _cpu_seconds() - self._cpu, max(_status_bytes("VmHWM") - self._resident, 0)


class Coordinator(Process):
    def serve(self):
        self._coordinator = ww.serve(store="memory://")
        return self._coordinator.address


class Peer(Process):
    def connect(self, server, settings):
        self._client = ww.connect(server, **settings)

    def shape(self, kind, size, steps=1):
        if kind == "dense":
            self._shapes = shapes_of(kind, size)
        else:
            names = (f"model.layers.{n // 768}.mlp.experts.{n % 768}.weight" for n in range(size))
            self._shapes = dict.fromkeys(names, _EXPERT if kind == "experts" else _STEP)
        largest = max(map(np.prod, set(self._shapes.values())))
        count = largest + _SHIFT * (len(self._shapes) + steps)
        # It has no zero, which is what a destination starts as.
        self._noise = np.random.default_rng(0).integers(1, 1 << 16, count, np.uint16).view(np.int16)

    def _words(self, step=0):
        for number, (name, shape) in enumerate(self._shapes.items(), step):
            length = shape[0] * (shape[1] if shape[1:] else 1)
            yield name, self._noise[_SHIFT * number :][:length].reshape(shape)


class Trainer(Peer):
    def allocate(self, shares_memory):
        """Tensors that share memory are windows on the noise. They differ in every block."""
        self._tensors = {
            name: _tensor(words if shares_memory else words.copy()) for name, words in self._words()
        }

    def warm_up(self):
        self._client.publish(_WARM_UP, "0", {"w": torch.ones(256)})

    def publish(self):
        self._client.publish(_MODEL, "0", self._tensors)

    def train(self, steps, saves):
        for step in steps:
            tensors = {name: _tensor(words) for name, words in self._words(step)}
            with self._client.publish(_MODEL, str(step), tensors) as holding:
                if saves:
                    holding.save()
                holding.wait_for_readers(1)


class Reader(Peer):
    def allocate(self):
        """With numpy's fill, because torch's idle threads would spin on into the timed part."""
        self._arrays = {name: np.empty(shape, np.int16) for name, shape in self._shapes.items()}
        for array in self._arrays.values():
            array.fill(0)
        self._tensors = {name: _tensor(array) for name, array in self._arrays.items()}

    def warm_up(self):
        self._client.pull(_WARM_UP, "0", {"w": torch.zeros(256)}).release()

    def pull(self, version="0"):
        report = self._client.pull(_MODEL, version, self._tensors).report
        if report.wire_bytes < report.nbytes:
            raise ww.TransferFailed(f"The pull did not move the whole model: {report}")

    def compare(self, step=0):
        for name, words in self._words(step):
            ours, theirs = self._arrays[name].reshape(-1), words.reshape(-1)
            for start in range(0, len(ours), _COMPARED_WORDS):
                some = slice(start, start + _COMPARED_WORDS)
                if not (ours[some] == theirs[some]).all():
                    raise ww.TransferFailed(f"{name!r} has wrong bytes at step {step}")

    def follow(self, steps):
        for step in steps:
            self.pull(self._client.wait(_MODEL, str(step - 1) if step else None))
            self.compare(step)

    def list_versions(self):
        return [info.version for info in self._client.versions(_MODEL)]


def _tensor(words):
    return torch.from_numpy(words).view(torch.bfloat16)


def _cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime


def _status_bytes(field):
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0])
