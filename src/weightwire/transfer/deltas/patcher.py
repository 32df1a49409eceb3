"""The reader's side: patching the bytes that a destination already has.

Nobody has to know what those are. A patch is applied, and the result is compared with the holder's
digest just as a read would be, so a wrong base and a damaged patch both end in a whole read.

The archive has no digests of slices. There the check comes first: the patch has a checksum, and the
destination's blocks must still have the digests with which the last pull left them.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from weightwire.fabric.delta_cost import PatchMisses
from weightwire.layout.columns import Bools, Ints, ints
from weightwire.layout.plan import Piece, Plan
from weightwire.layout.recutting import words_of
from weightwire.memory import gil
from weightwire.memory.digests import Digests
from weightwire.memory.patches import apply_patches
from weightwire.memory.window import Window
from weightwire.transfer.deltas.relayed import RelayedPatches
from weightwire.transfer.reading.source import Base, PatchSource, Source

_WORTHWHILE = 1 / 8  # Of the bytes that were tried.
_Open = Callable[[Ints], AbstractContextManager[Window]]


@dataclass
class Patched:
    """What became of one claim. All are by parcel."""

    patches: dict[int, bytes] = field(default_factory=dict)
    digests: dict[int, int] = field(default_factory=dict)
    wire_bytes: int = 0

    def rest_of(self, parcels: Ints) -> Ints:
        return parcels[~np.isin(parcels, ints(list(self.patches)))] if self.patches else parcels


class Patcher:
    """For one pull. Its lanes use it at once, each with parcels of its own."""

    def __init__(self, kept: RelayedPatches | None) -> None:
        self.kept = kept
        self.was_far = False
        self._misses: defaultdict[str, PatchMisses] = defaultdict(PatchMisses)
        self._proven: tuple[Plan, str, Bools] | None = None

    def note_proof(self, plan: Plan, content: str, intact: Bools) -> None:
        """Before the first write: these blocks are known to be those of that content id."""
        faults = np.concatenate(([0], np.cumsum(~intact)))
        first = plan.first_block
        self._proven = plan, content, faults[first + plan.block_count] == faults[first]

    def patch(
        self,
        source: Source,
        plan: Plan,
        parcels: Ints,
        window_on: _Open,
        cut_up: Callable[[Ints], list[Piece]],
        writing: Callable[[], None],
    ) -> Patched:
        """Called for every claim, whatever its source."""
        done, content, proven = Patched(), "", parcels[:0]
        if self._proven is not None and self._proven[0] is plan:
            _, content, untouched = self._proven
            proven = parcels[untouched[parcels]]
            untouched[parcels] = False  # If this claim fails, nobody knows what they hold.
        patching = source.patching
        self.was_far |= patching is not None and patching.densest > 0
        if patching is None or not (patching.has_patches and patching.densest):
            return done

        def attempt(some: Ints) -> bool:
            began, before = time.monotonic(), len(done.patches)
            for piece in cut_up(some):
                if piece.dtype is None:  # A reader that casts does not have the base.
                    look = partial(_digests_now, window_on, piece.parcels, source.digest_kind)
                    base = Base(look, content, np.isin(piece.parcels, proven))
                    _try(patching, source.digest_kind, plan, piece, base, window_on, writing, done)
            gained = plan.nbytes[ints(list(done.patches)[before:])].sum()
            if is_hit := bool(gained >= _WORTHWHILE * plan.nbytes[some].sum()):
                misses.hit()
            else:
                misses.miss(int(plan.nbytes[parcels].sum()), began, time.monotonic())
            return is_hit

        misses = self._misses[source.id]
        if not misses.is_out or patching.knows_misses:
            attempt(parcels)
        elif misses.may_probe(time.monotonic()):
            largest = len(parcels) - 1 - int(plan.nbytes[parcels][::-1].argmax())
            if attempt(parcels[largest : largest + 1]) and len(parcels) > 1:
                attempt(np.delete(parcels, largest))
        return done


@gil.in_short_turns()
def _try(
    source: PatchSource,
    kind: str,
    plan: Plan,
    piece: Piece,
    base: Base,
    window_on: _Open,
    writing: Callable[[], None],
    done: Patched,
) -> None:
    answer = source.patches(piece.held, base)
    done.wire_bytes += answer.nbytes
    came = ints([n for n, patch in enumerate(answer.patches) if patch is not None])
    if not len(came):
        return
    parcels, patches = piece.parcels[came], [answer.patches[n] or b"" for n in came.tolist()]
    with window_on(parcels) as window:
        window.gather()
        if any(patches):
            writing()
        words = words_of(plan.needs.wanted, plan.row[parcels])
        right = apply_patches(patches, window.runs, words)
        if any(patches):
            window.scatter()
        digests = window.digests(kind)
    right &= base.proven[came] if answer.digests is None else digests == answer.digests[came]
    for place in np.flatnonzero(right).tolist():
        parcel = int(parcels[place])
        done.patches[parcel], done.digests[parcel] = patches[place], int(digests[place])


def _digests_now(window_on: _Open, parcels: Ints, kind: str) -> Digests:
    with window_on(parcels) as window:
        window.gather()
        return window.digests(kind)
