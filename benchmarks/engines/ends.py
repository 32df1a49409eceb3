"""The processes beside the engines: a bare reader, and a trainer."""

import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import weightwire as ww
from benchmarks.engines.timer.fresh_memory import warm
from weightwire.memory.syscalls import prefer_huge_pages


class Reader:
    def pull(self, server, model, version, tensors, huge):
        """Like an engine's, its tensors are new and its client has not been used."""
        into = {
            name: torch.empty(shape, dtype=getattr(torch, dtype))
            for name, (shape, dtype) in tensors.items()
        }
        for tensor in into.values() if huge else ():
            prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        with ww.connect(server) as client:
            warm()
            began = time.perf_counter()
            report = client.pull(model, version, into).report
            seconds = time.perf_counter() - began
        assert {source.transport for source in report.sources} == {"local"}, report
        return seconds


class Trainer:
    def start(self, server, folder):
        self.client, self.holding = ww.connect(server), None
        files = Path(folder).glob("*.safetensors")
        self.tensors = {n: t.clone() for file in files for n, t in load_file(file).items()}
        self.twins = [tensor.clone() for tensor in self.tensors.values()]

    def step(self, model, version):
        """Every step negates the last norm, so that two give the first weights again."""
        if self.holding is not None:
            self.holding.release()
        self.tensors["model.norm.weight"].neg_()
        self.holding = self.client.publish(model, version, self.tensors)

    def copy(self):
        """On all of torch's threads. The best of three, as idle pages may have to come back."""
        return min(self._copy() for _ in range(3))

    def _copy(self):
        began = time.perf_counter()
        for twin, tensor in zip(self.twins, self.tensors.values(), strict=True):
            twin.copy_(tensor)
        return time.perf_counter() - began
