"""A reader's patches: those that it was sent and found right, kept for its own readers."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan
from weightwire.layout.recutting import recut
from weightwire.layout.slices import Slices
from weightwire.memory.lanes import on_a_core
from weightwire.transfer.deltas.patches import Patches, in_small_batches


class RelayedPatches(Patches):
    """A parcel that is a block is passed on as it came. Others are put together into blocks."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self.is_empty = True
        self._plan: Plan | None = None
        self._parcels: dict[int, bytes] = {}
        self._spanning: defaultdict[int, list[int]] = defaultdict(list)

    def add(self, plan: Plan, patches: dict[int, bytes]) -> None:
        """By parcel, before any of their blocks is served."""
        parcels = ints(list(patches))
        spans = np.column_stack((parcels, plan.first_block[parcels], plan.block_count[parcels]))
        with self._changed:
            # A later plan is only for what was missing, so its parcels may not fill their blocks.
            self._plan = self._plan or plan
            if plan is self._plan and patches:
                self.is_empty = False
                self._parcels |= patches
                for parcel, first, count in spans.tolist():
                    for block in range(first, first + count):
                        self._spanning[block].append(parcel)

    def _make(self, blocks: Ints, densest: float) -> Sequence[bytes | None]:
        results: list[bytes | None] = [None] * len(blocks)
        with self._changed:
            plan, parcels = self._plan, self._parcels
            found = [self._spanning.get(block, []) for block in blocks.tolist()]
        if plan is None:
            return results
        mixed = []
        for place, due in enumerate(plan.spanning[blocks].tolist()):
            if 0 < due == len(found[place]):
                if plan.is_block[found[place][0]]:
                    results[place] = parcels[found[place][0]]
                else:
                    mixed.append(place)
        sizes = [sum(len(parcels[parcel]) for parcel in found[place]) for place in mixed]
        for batch in in_small_batches(sizes):
            given = sorted({parcel for place in mixed[batch] for parcel in found[place]})
            held, patches = plan.wanted.take(ints(given)), [parcels[parcel] for parcel in given]
            wanted = Slices.of_blocks(self.manifest, blocks[mixed[batch]])
            with on_a_core():
                made = recut(self.manifest, held, patches, wanted)
            for place, patch in zip(mixed[batch], made, strict=True):
                results[place] = patch
        return results

    def _finish(self) -> None:
        with self._changed:
            self._parcels, self._spanning = {}, defaultdict(list)
