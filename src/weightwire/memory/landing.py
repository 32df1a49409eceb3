"""How a window is filled: in steps, each digested while it is still in the CPU's cache."""

from collections.abc import Iterator

import numpy as np

from weightwire.layout.blocks import BATCH_BLOCKS
from weightwire.memory import gil, syscalls
from weightwire.memory.digests import XXH3, Digests, digest_runs
from weightwire.memory.window import Window

_STEP_BYTES = 4 << 20


class Landing:
    """Iterate for parts of the window's runs, fill each before taking the next, then `finish`."""

    def __init__(self, window: Window, kind: str) -> None:
        self.window = window
        self._kind = kind
        self._digests: list[Digests] = []
        # A device digests its own tensors, after `scatter`. On the host `sum64` is too slow to gain
        # from the cache, and would keep the buffer that a GPU's holder has lent.
        self._in_steps = kind == XXH3 and not window.has_kernel
        step = count = len(window.runs)
        if self._in_steps and not gil.is_contended():
            step = max(_STEP_BYTES * count // syscalls.total(window.runs), 1)
        if self._in_steps or window.is_on_host:
            step = min(step, BATCH_BLOCKS)  # What one system call takes.
        self.parts = [slice(start, min(start + step, count)) for start in range(0, count, step)]

    def __iter__(self) -> Iterator[slice]:
        self._digests.clear()
        for part in self.parts:
            yield part
            if self._in_steps:
                self._digests.append(digest_runs(self._kind, self.window.runs[part]))

    def finish(self) -> Digests:
        """Move what landed in a buffer into the tensors, and return every block's digest."""
        self.window.scatter()
        if not self._in_steps:
            return self.window.digests(self._kind)
        return np.concatenate(self._digests)
