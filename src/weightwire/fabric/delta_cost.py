"""When a delta is faster than whole blocks. Pure: no clock.

A delta saves time on the link, and costs time on the cores of both ends: some for every byte, which
is compared, and much more for every change. `docs/performance.md` has the measurements.
"""

import math

_ASSUMED_RATE = 1.25e9  # 10 Gbit/s, until a link has shown its own.
_SECONDS_PER_BYTE = 0.1e-9
_SECONDS_PER_CHANGE = 12e-9
_BYTES_PER_CHANGE = 1.3
_WORD = 2
_LEAST_SHARE = 0.005  # No training step changes less.
_TELLING_BYTES = 8 << 20  # Less shows only the link's latency and its bursts.
_REMEMBERED_BYTES = 256 << 20
_FREELY_MISSED_BYTES = 32 << 20
_TIME_PER_PROBE = 20


def densest_that_pays(rate: float) -> float:
    """The share of a block's words that may have changed, on a link of these bytes a second."""
    saved = _WORD * (1 / rate - _SECONDS_PER_BYTE)
    share = saved / (_SECONDS_PER_CHANGE + _BYTES_PER_CHANGE / rate)
    return share if share >= _LEAST_SHARE else 0


class LinkRate:
    """How fast whole blocks have lately come from one holder, over all lanes together."""

    def __init__(self) -> None:
        self._lanes, self._since = 0, 0.0
        self._bytes = self._seconds = 0.0

    @property
    def value(self) -> float:
        is_known = self._bytes >= _TELLING_BYTES and self._seconds > 0
        return self._bytes / self._seconds if is_known else _ASSUMED_RATE

    def begin(self, now: float) -> None:
        if not self._lanes:
            self._since = now
        self._lanes += 1

    def end(self, nbytes: int, now: float) -> None:
        kept = math.exp(-nbytes / _REMEMBERED_BYTES)
        self._bytes = self._bytes * kept + nbytes
        self._seconds = self._seconds * kept + now - self._since
        self._lanes, self._since = self._lanes - 1, now


class PatchMisses:
    """Whether one source's patches have been of use to one pull.

    They are not if the reader lacks the base, or if too much has changed. Either may hold for only
    part of a model, so after a miss it goes on probing, with one parcel of a piece.
    """

    def __init__(self) -> None:
        self._missed_bytes, self._next_probe = 0, -math.inf

    @property
    def is_out(self) -> bool:
        return self._missed_bytes > 0

    def may_probe(self, now: float) -> bool:
        return self._missed_bytes < _FREELY_MISSED_BYTES or now >= self._next_probe

    def hit(self) -> None:
        self._missed_bytes = 0

    def miss(self, nbytes: int, began: float, now: float) -> None:
        self._missed_bytes += nbytes
        self._next_probe = now + _TIME_PER_PROBE * (now - began)
