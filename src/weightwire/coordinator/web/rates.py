"""Readers' rates, from successive looks at their progress. Pure.

A reader reports every couple of seconds, and nobody notes when. So a rate runs from one change that
was seen to another, and each is dated halfway between two looks.
"""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

WINDOW_SECONDS = 12.0
STALLED_SECONDS = 6.0


class _Track(NamedTuple):
    nbytes: int
    still_since: float
    changes: list[tuple[float, int]]


class Rates:
    def __init__(self) -> None:
        self._tracks: dict[Hashable, _Track] = {}
        self._looked_at = 0.0

    def look(self, now: float, progress: Mapping[Hashable, int]) -> dict[Hashable, float | None]:
        """In bytes a second: 0 for one that has stalled, and `None` while it is too soon to say."""
        before = self._tracks if now - self._looked_at <= WINDOW_SECONDS else {}
        moment, self._looked_at, self._tracks = (self._looked_at + now) / 2, now, {}
        for reader, nbytes in progress.items():
            track = before.get(reader)
            if track is None or nbytes < track.nbytes:
                track = _Track(nbytes, now, [])
            elif nbytes > track.nbytes:
                recent = [
                    change for change in track.changes if moment - change[0] <= WINDOW_SECONDS
                ]
                track = _Track(nbytes, now, [*(recent or track.changes[-1:]), (moment, nbytes)])
            self._tracks[reader] = track
        return {reader: _rate(track, now) for reader, track in self._tracks.items()}


def _rate(track: _Track, now: float) -> float | None:
    if now - track.still_since >= STALLED_SECONDS:
        return 0
    if len(track.changes) < 2:
        return None
    (began, first), (ended, last) = track.changes[0], track.changes[-1]
    return (last - first) / (ended - began)
