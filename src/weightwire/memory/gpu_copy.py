"""A model to or from a GPU, copied by its blocks' addresses.

torch takes 5 us of Python for each tensor, which is longer than the bytes of an expert take.
"""

from dataclasses import dataclass

import torch

from weightwire.memory import device
from weightwire.memory.base import Memory


@dataclass(frozen=True)
class GpuCopy:
    target: Memory
    source: Memory
    gpu: torch.device

    @classmethod
    def between(cls, target: Memory, source: Memory) -> "GpuCopy | None":
        """Only for equal, contiguous tensors, on one NVIDIA GPU or between that and the host."""
        ends = (target, source)
        gpus = {end.sole_device for end in ends if end.placement.devices}
        if len(gpus) != 1 or (gpu := gpus.pop()) is None or not device.copies_runs(gpu):
            return None
        if target.manifest != source.manifest:
            return None
        is_contiguous = all(end.placement.regions.all_contiguous for end in ends)
        return cls(target, source, gpu) if is_contiguous else None

    def copy(self) -> None:
        """The caller's kernels must be done with both ends. Returns once the bytes have landed."""
        targets, lengths = self.target.placement.runs.T
        sources = self.source.placement.runs[:, 0]
        is_within = self.target.placement.devices == self.source.placement.devices
        if is_within and device.kernel_pays(self.gpu, len(lengths)):
            device.copy_blocks(self.gpu, targets, sources, lengths)
        else:
            device.copy_runs(self.gpu, targets, sources, lengths)
