"""The digest that a stock trainer may give for a shard.

Its bytes are signed 32-bit words in rows of 1,024. What is hashed is the size, then the sum and the
position-weighted sum of the rows' sums, the same of the words left over, and the bytes left over.
So it misses any change that keeps the sum of each row, such as a swap within one.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

ROW_BYTES = 4096


class ShardDigest:
    def __init__(self) -> None:
        self._nbytes = 0
        self._rows = np.zeros(2, dtype=np.int64)
        self._rest: list[int] = []

    def update(self, data: memoryview) -> None:
        """Every part but the last must be whole rows."""
        in_rows, in_words = len(data) - len(data) % ROW_BYTES, len(data) - len(data) % 4
        rows = np.frombuffer(data[:in_rows], "<i4").reshape(-1, ROW_BYTES // 4)
        self._rows += _sums(rows.sum(axis=1, dtype=np.int64), self._nbytes // ROW_BYTES + 1)
        if in_words > in_rows:
            self._rest += _sums(np.frombuffer(data[in_rows:in_words], "<i4"), 1).tolist()
        if len(data) > in_words:
            self._rest += [sum(data[in_words:]), len(data) - in_words]
        self._nbytes += len(data)

    def hexdigest(self) -> str:
        rows = self._rows.tolist() if self._nbytes >= ROW_BYTES else []
        numbers = np.array([self._nbytes, *rows, *self._rest], dtype="<i8")
        return hashlib.blake2b(numbers.tobytes(), digest_size=16).hexdigest()


def _sums(values: NDArray[np.signedinteger], first: int) -> NDArray[np.int64]:
    """Both wrap around at 64 bits."""
    positions = np.arange(first, first + len(values), dtype=np.int64)
    return np.array([values.sum(dtype=np.int64), (positions * values).sum()], dtype=np.int64)
