"""Both encodings by themselves, on the same blocks and the same threads."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from benchmarks.deltas import steps, xor_zstd
from weightwire.cli.bench.models import Model
from weightwire.memory.patches import apply_patches, diff_runs

_WORD_BYTES = 2


def _runs(blocks):
    return np.array([(block.ctypes.data, len(block)) for block in blocks], np.int64)


def _words(blocks):
    return np.full(len(blocks), _WORD_BYTES, np.int64)


class Codec:
    def allocate(self, size, share):
        old, new, patched = [Model("dense", size) for _ in range(3)]
        steps.take_step(new.tensors, share, seed=0)
        self._old, self._new, self._patched = (
            xor_zstd.blocks_of(steps.flat_words(model.tensors)) for model in (old, new, patched)
        )
        return new.nbytes

    def round_trip(self, is_ours, threads):
        """The seconds to encode, the seconds to decode and apply, and whether that was right."""
        for patched, old in zip(self._patched, self._old, strict=True):
            patched[:] = old
        old, new, patched = (
            _divided(blocks, threads) for blocks in (self._old, self._new, self._patched)
        )
        if is_ours:
            words = list(map(_words, old))
            old, new, patched = (list(map(_runs, each)) for each in (old, new, patched))
            encoded, encoding = _timed(diff_runs, old, new, words)
            _, decoding = _timed(apply_patches, encoded, patched, words)
        else:
            encoded, encoding = _timed(xor_zstd.encode, old, new)
            _, decoding = _timed(xor_zstd.apply, encoded, patched)
        return encoding, decoding, all(map(np.array_equal, self._patched, self._new))


def _divided(blocks, threads):
    """Into stretches of about the same number of bytes."""
    ends = np.cumsum(list(map(len, blocks)))
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], threads + 1), side="right")
    return [blocks[start:stop] for start, stop in pairwise(cuts) if start < stop]


def _timed(work, *columns):
    with ThreadPoolExecutor(len(columns[0])) as pool:
        began = time.perf_counter()
        results = list(pool.map(work, *columns))
        return results, time.perf_counter() - began
