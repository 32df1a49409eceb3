"""What one pull still lacks. It outlives any one plan, so a change of sources repeats no read."""

from collections.abc import Collection

import numpy as np

from weightwire.layout.catalog import Needs
from weightwire.layout.columns import Bools, Ints, distinct, spread
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan, plan_for, rows_reached
from weightwire.layout.tiling import Boxes, stretches


class Ledger:
    """`finish` is called by one thread at a time, and `adopt` only while nothing is being read."""

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self._plan: Plan | None = None
        self._missing: Bools = np.zeros(0, dtype=bool)
        # For each wanted block, the missing parcels that span it. Before any plan, 1 or 0.
        self._awaited = np.zeros(len(needs.wanted.blocks), dtype=np.int64)
        self._awaited[needs.order] = 1
        self._skipped = False
        self._unfinished_rows: Bools | None = None
        self._last_draft: tuple[object, Plan | None] = None, None

    @property
    def plan(self) -> Plan:
        assert self._plan is not None
        return self._plan

    @property
    def is_done(self) -> bool:
        return not self._awaited.any()

    def skip(self, blocks: Ints) -> None:
        """Before any plan: these wanted blocks are right already, or are filled some other way."""
        self._awaited[blocks] = 0
        self._skipped, self._unfinished_rows = True, None

    def missing(self, rows: range) -> Ints:
        """The parcels of these wanted rows that are still to read, in order, under the plan."""
        if self._plan is None:
            return np.zeros(0, dtype=np.int64)
        missing, row = self._missing, self.plan.row
        if len(rows) < len(self.needs.wanted):
            missing = missing & (row >= rows.start) & (row < rows.stop)
        return np.flatnonzero(missing)

    def finish(self, parcels: Ints) -> Ints:
        """Returns the wanted blocks that these parcels complete."""
        plan = self.plan
        self._missing[parcels] = False
        self._unfinished_rows = None
        if plan.is_all_blocks:
            self._awaited[blocks := plan.first_block[parcels]] = 0
            return blocks
        blocks = spread(plan.first_block[parcels], plan.block_count[parcels])
        np.subtract.at(self._awaited, blocks, 1)
        return distinct(blocks[self._awaited[blocks] == 0])

    def may_gain_from(self, held: Manifest | None) -> bool:
        """Whether it has part of an unfinished shard. `None` is a manifest not yet seen."""
        if held is None:
            return True
        if (unfinished := self._unfinished_rows) is None:
            unfinished = np.zeros(len(self.needs.wanted), dtype=bool)
            unfinished[self.needs.wanted.blocks.row[self._awaited > 0]] = True
            self._unfinished_rows = unfinished
        return bool(unfinished[rows_reached(self.needs, held)].any())

    def is_covered_by(self, sources: Collection[Manifest]) -> bool:
        """Under the present plan."""
        if self._plan is None:
            return False
        uncovered = self._missing.copy()
        for held in set(sources):
            uncovered[self._plan.supply(held).parcels] = False
        return not uncovered.any()

    def draft(self, sources: Collection[Manifest]) -> Plan | None:
        """A plan by which these sources supply all that is missing now, if there is one."""
        useful = frozenset(filter(self.may_gain_from, sources))
        if not useful and not self.is_done:
            return None
        key = (useful, np.count_nonzero(self._missing))
        if self._last_draft[0] != key:
            plan = plan_for(self.needs, useful, self._boxes_left())
            self._last_draft = key, None if len(plan.gaps.row) else plan
        return self._last_draft[1]

    def adopt(self, plan: Plan) -> None:
        self._plan, self._last_draft = plan, (None, None)
        self._missing, self._awaited = np.ones(len(plan), dtype=bool), plan.spanning.copy()

    def _boxes_left(self) -> Boxes | None:
        """`None` for all that is needed."""
        if self._plan is not None:
            return self._plan.boxes_of(np.flatnonzero(self._missing))
        if not self._skipped:
            return None
        boxes, wanted = self.needs.boxes, self.needs.wanted
        box_of = np.zeros(len(wanted), dtype=np.int64)
        box_of[boxes.row] = np.arange(len(boxes.row))
        blocks, left = wanted.blocks, np.flatnonzero(self._awaited)
        rows = blocks.row[left]
        start, length = (
            column[left] // wanted.itemsize[rows] for column in (blocks.start, blocks.length)
        )
        return stretches(boxes, box_of[rows], start, length)
