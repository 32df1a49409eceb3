"""Synthetic training steps on bfloat16 tensors, and a hash of the result."""

import hashlib

import numpy as np

from benchmarks.storage.weights import words_of

_ULPS = np.array([-3, -2, -1, 1, 2, 3], np.int16)
_NOISE_WORDS = 1 << 20


def flat_words(tensors):
    return [words_of(tensor).reshape(-1) for tensor in tensors.values()]


def take_step(tensors, share, seed):
    """Moves this share of the values, at uniform positions, by 1 to 3 ulp either way.

    A share of 1 moves every value by any amount, which leaves nothing for an encoder to find.
    """
    random = np.random.default_rng(seed)
    if share == 1:
        noise = random.integers(1, 1 << 16, _NOISE_WORDS, np.uint16).view(np.int16)
        for words in flat_words(tensors):
            for start in range(0, len(words), _NOISE_WORDS):
                part = words[start : start + _NOISE_WORDS]
                part += noise[: len(part)]
        return
    for words in flat_words(tensors):
        count = random.binomial(len(words), share)
        places = random.choice(len(words), count, replace=False, shuffle=False)
        words[places] += random.choice(_ULPS, count)


def sha256(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(np.ascontiguousarray(words_of(tensor)))
    return digest.hexdigest()
