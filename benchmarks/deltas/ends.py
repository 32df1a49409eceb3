"""A trainer and a reader, which use only weightwire's public API."""

import time

from benchmarks.deltas import steps, xor_zstd
from benchmarks.deltas.codec import Codec
from benchmarks.swarm.ends import Coordinator
from weightwire import Shard, connect
from weightwire.cli.bench.models import Model, chunk

__all__ = ["Codec", "Coordinator", "Reader", "Trainer"]


def _left_columns(name, size):
    return chunk(size, len(size) - 1, 0, 2)


class _End:
    def connect(self, server, model, settings):
        self._client, self._name = connect(server, **settings), model


class Trainer(_End):
    def allocate(self, size, how):
        self._model, self._how, self._holdings = Model("dense", size), how, []

    def step(self, share, seed, with_xor):
        """With `with_xor`, returns the size of this step in the other encoding."""
        # Tensors that are served in place must not change. A snapshot stays until the next is out.
        while len(self._holdings) > bool(self._how):
            self._holdings.pop(0).release()
        blocks = xor_zstd.blocks_of(steps.flat_words(self._model.tensors))
        before = [block.copy() for block in blocks] if with_xor else None
        steps.take_step(self._model.tensors, share, seed)
        return before and sum(map(len, xor_zstd.encode(before, blocks)))

    def publish_at(self, start, version):
        """Returns when it began. All processes of a machine share the monotonic clock."""
        time.sleep(max(start - time.monotonic(), 0))
        began, tensors = time.monotonic(), self._model.tensors
        self._holdings.append(self._client.publish(self._name, version, tensors, **self._how))
        return began

    def sha256(self, is_resharded):
        return steps.sha256(
            tensor[_left_columns(name, tensor.shape)] if is_resharded else tensor
            for name, tensor in self._model.tensors.items()
        )


class Reader(_End):
    def allocate(self, size, is_resharded):
        model = self._model = Model("dense", size, _left_columns if is_resharded else None)
        model.advance()  # So that it starts with none of the trainer's blocks.
        self._into, self._version = model.tensors, None
        if is_resharded:
            self._into = {
                name: Shard(tensor, [0] * tensor.ndim, model.sizes[name])
                for name, tensor in model.tensors.items()
            }

    def pull_next(self):
        self._version = self._client.wait(self._name, after=self._version)
        report = self._client.pull(self._name, self._version, self._into).report
        return time.monotonic(), {
            "nbytes": report.nbytes,
            "wire_bytes": report.wire_bytes,
            "transports": sorted({source.transport for source in report.sources}),
            "stages": dict(report.stages),
        }

    def sha256(self):
        return steps.sha256(self._model.tensors.values())
