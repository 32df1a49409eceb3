"""What every loader shares: the tensors that it fills, their check, and the peak of memory."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.storage import weights
from benchmarks.swarm.holder import Holder
from weightwire.cli.bench.models import chunk, tensor_parallel_axis


def _box(name, shape, rank, ranks):
    axis = tensor_parallel_axis(name, shape)
    return chunk(shape, 0, 0, 1) if axis is None else chunk(shape, axis, rank, ranks)


def _status_bytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) << 10


class Destination(Holder):
    """A subclass's `move` fills `tensors` from `uri`, which is a folder of `files`."""

    def allocate(self, checkpoint, uri, rank=0, ranks=1):
        """Separately allocated, touched tensors, with Megatron's layout. Returns their size."""
        self.uri, self.files = uri, [f"{uri}/{name}" for name in checkpoint.files]
        self.shapes, self.tensors = weights.shapes(checkpoint.size), {}
        self.boxes = {name: _box(name, shape, rank, ranks) for name, shape in self.shapes.items()}
        for name, box in self.boxes.items():
            lengths = [side.stop - side.start for side in box]
            self.tensors[name] = torch.empty(lengths, dtype=torch.bfloat16)
            weights.words_of(self.tensors[name]).fill(0)
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def warm_up(self):
        self.move()

    def move_at(self, start):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        resident = _status_bytes("VmRSS")
        return {**super().move_at(start), "extra_memory": _status_bytes("VmHWM") - resident}

    def first_wrong_tensor(self):
        for number, (name, shape) in enumerate(self.shapes.items()):
            (rows, *columns), ours = self.boxes[name], weights.words_of(self.tensors[name])
            for row, words in weights.runs(number, shape):
                low, high = max(row, rows.start), min(row + len(words), rows.stop)
                if low < high and not np.array_equal(
                    ours[low - rows.start : high - rows.start],
                    words[low - row : high - row, *columns],
                ):
                    return name
        return None
