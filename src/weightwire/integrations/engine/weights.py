"""A loaded model's memory: where its tensors are, and what post-processing made of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.blueprint import Blueprint, Snapshot
from weightwire.integrations.engine.places import Place, storage_id
from weightwire.integrations.engine.plan import Plan
from weightwire.integrations.engine.probes import Catalog
from weightwire.integrations.engine.reach import is_plain
from weightwire.integrations.engine.trace import trace
from weightwire.integrations.engine.watch import Seen, watching

_PLANS_KEPT = 3  # The checkpoint's, the trainer's, and a refused one.


class Weights:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.blueprint = engine, Blueprint(engine)
        self.plan: Plan | None = None
        """By which it was last filled."""
        self.is_inert = False
        """Post-processing neither changes the parameters nor derives anything from them."""
        self.homes: dict[str, Tensor] = {}
        """The tensors that loading made, whose addresses captured graphs depend on."""
        self.rewritten: set[int] = set()
        """The storages that loading has written."""
        self.is_tracing = False
        self.unprocessed: Snapshot = []
        self.loaded: Snapshot = []
        self._first: Snapshot = []
        self._processed: set[int] = set()  # The blocks that post-processing reads or writes.
        self._plans: list[Plan] = []
        self._others = set(map(storage_id, _plain(self.blueprint.others).values()))

    def plan_for(self, catalog: Catalog) -> Plan:
        """On the thread that runs the model."""
        plan = next((plan for plan in self._plans if plan.catalog == catalog), None)
        try:
            self.is_tracing = True
            plan = plan or trace(self.engine, self.blueprint, catalog)
        finally:
            self.is_tracing = False
        self._plans = [plan, *(other for other in self._plans if other is not plan)][:_PLANS_KEPT]
        return plan

    def is_plain_for(self, plan: Plan) -> bool:
        """Whether copying its direct names is all that an update by this plan takes."""
        return (
            self.is_inert
            and self.plan is not None
            and not (plan.streamed or plan.indirect or self.plan.streamed or self.plan.indirect)
            and plan.covered == self.plan.covered
            and self._processed.isdisjoint(plan.covered)
        )

    @contextmanager
    def watched(self) -> Iterator[Seen]:
        with self.engine.scope(), watching() as watch:
            yield watch
        self.rewritten |= watch.written

    def process(self, process: Callable[[], None]) -> None:
        """For the first time. It is watched, to learn whether updates must repeat it."""
        self.note_unprocessed()
        before = self._occupants()
        with self.watched() as watch:
            process()
        own = self.own_tensors()
        self.homes = {path: tensor.detach() for path, tensor in own.items()}
        self.loaded = self._first = self.blueprint.snapshot()  # Graphs may use what it keeps alive.
        self._processed = {
            block
            for (block, then), (_, now) in zip(before, self._occupants(), strict=True)
            if then is None or then != now or then.block in watch.used
        }
        # A kernel that goes unseen may have filled any new tensor, but a single number.
        known = {place.block for _, place in before if place is not None}
        made = (t for t in own.values() if storage_id(t) not in known and t.numel() > 1)
        self.is_inert = next(made, None) is None and not any(
            block.is_deferred or (block.is_parameter and number in self._processed)
            for number, block in enumerate(self.blueprint.blocks)
        )

    def start_afresh(self, *, with_deferred: bool) -> None:
        """Return to the model as it was built, after an attempt that may have changed anything."""
        blueprint, blocks = self.blueprint, dict[int, Tensor]()
        self.plan, self.homes, self.unprocessed, self.loaded, self._first = None, {}, [], [], []
        for name in self.engine.bookkeeping:
            vars(self.engine.model).pop(name, None)

        def data_of(place: Place) -> Tensor:
            if (number := place.block) not in blocks:
                block = blueprint.blocks[number]
                blocks[number] = (
                    blueprint.new_block(number, is_loaded=False)
                    if with_deferred or not block.is_deferred
                    else torch.empty(block.nbytes, dtype=torch.uint8, device="meta")
                )
            return place.over(blocks[number])

        blueprint.rebuild(data_of)

    def note_unprocessed(self) -> None:
        """Without its tensors, which post-processing means to free."""
        self.unprocessed = self.blueprint.snapshot()
        for copy in self.unprocessed:
            if isinstance(copy, dict) and any(map(_is_tensor_type, {*map(type, copy.values())})):
                copy.update({key: Tensor for key, v in copy.items() if isinstance(v, Tensor)})

    def own_tensors(self, *, with_rewritten: bool = False) -> dict[str, Tensor]:
        """Those that come from the checkpoint, or were made after the model was built."""
        others = self._others - self.rewritten if with_rewritten else self._others
        tensors = _plain(self.blueprint.reach.walk().tensors)
        return {path: t for path, t in tensors.items() if storage_id(t) not in others}

    def moved(self) -> list[str]:
        """The tensors that the engine has replaced since it loaded them."""
        now = self.blueprint.reach.walk().tensors
        return [
            repr(path)
            for path, home in self.homes.items()
            if path in now and (not is_plain(now[path]) or where(now[path]) != where(home))
        ]

    def _occupants(self) -> list[tuple[int, Place | None]]:
        occupants = self.blueprint.occupants()
        return [(raw.place.block, None if t is None else where(t)) for raw, t in occupants]


def where(tensor: Tensor) -> Place:
    return Place.of(storage_id(tensor), tensor)


@cache
def _is_tensor_type(kind: type) -> bool:
    return issubclass(kind, Tensor)


def _plain(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {path: tensor for path, tensor in tensors.items() if is_plain(tensor)}
