"""Packing many small strided regions of host memory at once.

One copy for each would cost more in Python, and in handing the GIL round, than in moving bytes.
"""

import numpy as np

from weightwire.layout.columns import Bools, Ints
from weightwire.memory.host import arrays_at
from weightwire.memory.regions import Regions

_SMALL_BYTES = 32 << 10
_STEP_BYTES = 512 << 10  # Each step passes through a temporary array, which should stay in cache.
_MIN_COUNT = 8


def copy_small(regions: Regions, rows: Ints, runs: Ints, *, into_tensors: bool) -> Bools:
    """Between rows and their runs, for those that are small and whole. Says which those were."""
    done: Bools = (runs[:, 1] == regions.nbytes[rows]) & (runs[:, 1] <= _SMALL_BYTES)
    if np.count_nonzero(done) < _MIN_COUNT:
        return np.zeros_like(done)
    places = np.flatnonzero(done)
    forms = np.column_stack(
        [c[rows[places]] for c in (regions.itemsize, regions.shape, regions.strides)]
    )
    order = np.lexsort(forms.T)
    ends = np.flatnonzero((forms[order[1:]] != forms[order[:-1]]).any(axis=1)) + 1
    for alike in np.split(places[order], ends):
        _, shape, word, strides = regions.view(rows[alike[0]])
        step = _STEP_BYTES // int(runs[alike[0], 1])
        tensors, theirs = arrays_at(regions.address[rows[alike]], shape, word, strides)
        packed, ours = arrays_at(runs[alike, 0], shape, word)
        for start in range(0, len(alike), step):
            some = slice(start, start + step)
            if into_tensors:
                tensors[theirs[some]] = packed[ours[some]]
            else:
                packed[ours[some]] = tensors[theirs[some]]
    return done
