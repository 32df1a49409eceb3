"""What every version and folder holds, as a function of the seed, and the layouts that take it.

Only numpy makes and compares the values, so no check leans on the code that it checks.
"""

import zlib
from functools import cache

import numpy as np
import torch

import weightwire as ww

FILES = "files"
FOLDERS = 4
SHAPES = {
    "whole": {"embed": (700, 512), "attention": (384, 768), "norm": (6, 130)},
    "delta": {"embed": (1100, 640), "up": (511, 1030), "down": (257, 96), "norm": (6, 64)},
    "ranks": {"embed": (2500, 1024), "up": (1024, 1500), "down": (301, 900), "norm": (6, 64)},
}
_FILE_BYTES = {"config.json": 700, "weights.bin": 1_700_000, "extra/vocabulary.txt": 600_000}
_STEPS_PER_CHANGE = 64
_STEPS_PER_UPHEAVAL = 8  # Then every word changes, so that no patch pays.
_FINITE = 0xBFFF  # No NaN, whose bits a cast need not keep.
_PADDING = 0x5A5A


def _generator(*parts):
    return np.random.default_rng(zlib.crc32(repr(parts).encode()))


def _noise(model, name, below):
    return _generator(model, name, below).integers(0, below, SHAPES[model][name], np.uint16)


# Made once, in the fork server: each word's first value, and the step at which it changes.
_STARTS = {
    (model, name): (_noise(model, name, 1 << 16), _noise(model, name, _STEPS_PER_CHANGE))
    for model, names in SHAPES.items()
    for name in names
}


def values(seed, model, step, name, box):
    """The bits of bfloat16 numbers."""
    first, phase = _STARTS[model, name]
    laps, rest = divmod(step, _STEPS_PER_CHANGE)
    words = first[box] + (phase[box] < rest)
    words += (seed + laps + 40503 * (step // _STEPS_PER_UPHEAVAL)) & 0xFFFF
    words &= _FINITE
    return words


@cache
def files(seed, folder):
    return {name: _generator(seed, folder, name).bytes(n) for name, n in _FILE_BYTES.items()}


def box_of(shape, axis, part, parts):
    box = [slice(0, length) for length in shape]
    box[axis] = slice(shape[axis] * part // parts, shape[axis] * (part + 1) // parts)
    return tuple(box)


def as_tensor(words):
    if words.itemsize == 4:
        return torch.from_numpy(words.view(np.float32))
    return torch.from_numpy(words.view(np.int16)).view(torch.bfloat16)


def as_words(tensor):
    return tensor.view(torch.int16).numpy().view(np.uint16)


def as_shard(words, box, shape):
    tensor = as_tensor(words)
    return tensor if words.shape == shape else ww.Shard(tensor, [s.start for s in box], shape)


def differences(name, found, expected):
    if found.shape != expected.shape:
        return [f"{name} has the shape {found.shape}"]
    if np.array_equal(found, expected):
        return []
    wrong = np.argwhere(found != expected)
    return [f"{len(wrong):,} words of {name} are wrong, from {wrong[0].tolist()}"]


class Destination:
    """One reader's memory for one model. `step` is what it is known to hold, if anything."""

    def __init__(self, seed, model, layout):
        self._seed, self._model, self.step = seed, model, None
        self._boxes, self._words, self._padding, self.into = {}, {}, {}, {}
        cut = {"rows": (0, 1, 2), "columns": (1, 1, 3)}.get(layout, (0, 0, 1))
        for name, shape in SHAPES[model].items():
            box = self._boxes[name] = box_of(shape, *cut)
            rows, columns = (side.stop - side.start for side in box)
            if layout == "columns":
                padded = np.full((rows, columns + 3), _PADDING, np.uint16)
                words, self._padding[name] = padded[:, :columns], padded[:, columns:]
            elif layout == "transposed":
                words = np.full((columns, rows), _PADDING, np.uint16).T
            else:
                words = np.full((rows, columns), _PADDING, "u4" if layout == "cast" else "u2")
            self._words[name], self.into[name] = words, as_shard(words, box, shape)

    def differences(self, step):
        found = []
        for name, words in self._words.items():
            expected = values(self._seed, self._model, step, name, self._boxes[name])
            if words.itemsize == 4:
                expected = expected.astype(np.uint32) << 16
            found += differences(name, words, expected)
        outside = [name for name, words in self._padding.items() if (words != _PADDING).any()]
        return found + [f"the padding of {name} was written" for name in outside]
