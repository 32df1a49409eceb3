"""A dense Llama whose every word follows from its place, so that checking needs no second copy."""

import math
from functools import cache

import numpy as np
import torch

from weightwire.cli.bench.models import shapes_of

_NOISE_WORDS = 1 << 22
_RUN_WORDS = 1 << 18


def shapes(size):
    return shapes_of("dense", size)


def words_of(tensor):
    """Through numpy, because torch's idle threads would spin on into the timed part."""
    return tensor.view(torch.int16).numpy()


def runs(number, shape):
    """Yields the first row and the words of each run of rows in the `number`th tensor."""
    width = math.prod(shape[1:])
    step, random = max(_RUN_WORDS // width, 1), np.random.default_rng([number, *shape])
    for row in range(0, shape[0], step):
        count = min(step, shape[0] - row) * width
        start = random.integers(_NOISE_WORDS - count)
        yield row, _noise()[start : start + count].reshape(-1, *shape[1:])


def whole(number, shape):
    tensor = torch.empty(shape, dtype=torch.bfloat16)
    for row, words in runs(number, shape):
        words_of(tensor)[row : row + len(words)] = words
    return tensor


@cache
def _noise():
    """It has no zero, which is what a destination starts as."""
    return np.random.default_rng(0).integers(1, 1 << 16, _NOISE_WORDS, np.uint16).view(np.int16)
