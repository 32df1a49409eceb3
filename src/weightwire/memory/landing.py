"""How a window is filled: in steps, each digested while it is still in the CPU's cache."""

from collections.abc import Iterator

import numpy as np

from weightwire.memory import gil, syscalls
from weightwire.memory.digests import XXH3, Digests, digest_runs
from weightwire.memory.window import Window

_STEP_BYTES = 2 << 20


class Landing:
    """Iterate for parts of the window's runs, fill each before taking the next, then `finish`."""

    def __init__(self, window: Window, kind: str) -> None:
        self.window = window
        self._kind = kind
        self._digests: list[Digests] = []
        # Otherwise the device digests its own tensors, after `scatter`.
        self._in_steps = kind == XXH3 or window.is_on_host

    def __iter__(self) -> Iterator[slice]:
        runs = self.window.runs
        if not self._in_steps:
            yield slice(0, len(runs))
            return
        count = max(_STEP_BYTES * len(runs) // syscalls.total(runs), 1)
        if gil.is_contended():
            count = len(runs)
        for start in range(0, len(runs), count):
            part = slice(start, min(start + count, len(runs)))
            yield part
            self._digests.append(digest_runs(self._kind, runs[part]))

    def finish(self) -> Digests:
        """Move what landed in a buffer into the tensors, and return every block's digest."""
        self.window.scatter()
        if not self._in_steps:
            return self.window.digests(self._kind)
        return np.concatenate(self._digests)
