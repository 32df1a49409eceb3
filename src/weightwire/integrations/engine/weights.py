"""A loaded model's memory: where its tensors are, and what post-processing made of them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from weightwire.errors import first_few
from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.blueprint import ABSENT, SMALL_BYTES, Blueprint, Snapshot
from weightwire.integrations.engine.places import Place, bytes_of, storage_id
from weightwire.integrations.engine.plan import Plan
from weightwire.integrations.engine.probes import Catalog
from weightwire.integrations.engine.reach import is_plain
from weightwire.integrations.engine.trace import trace
from weightwire.integrations.engine.watch import Seen, watching
from weightwire.memory.copies import copy_tensors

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
        self.was_written = False
        """By the engine itself, since the last update was planned."""
        self.is_tracing = self.is_asleep = False
        self.falling_asleep = threading.Lock()
        self.unprocessed: Snapshot = []
        self.loaded: Snapshot = []
        self._first: Snapshot = []
        self._processed: set[int] = set()  # The blocks that post-processing reads or writes.
        self._plans: list[Plan] = []
        others = {storage_id(t): (path, t) for path, t in _plain(self.blueprint.others).items()}
        self._others = {storage: path for storage, (path, _) in others.items()}
        self._first_bytes = {
            storage: (memory, memory.to("cpu", copy=True))
            for storage, (_, tensor) in others.items()
            if len(memory := bytes_of(tensor)) <= SMALL_BYTES
        }
        self._read_first: set[int] = set()
        self._in_inference_mode = torch.is_inference_mode_enabled()

    def plan_for(self, catalog: Catalog) -> Plan:
        """On the thread that runs the model."""
        plan = next((plan for plan in self._plans if plan.catalog == catalog), None)
        try:
            self.is_tracing = True
            with self.as_at_the_start():
                plan = plan or trace(self.engine, self.blueprint, catalog, self._unmapped())
        finally:
            self.is_tracing = False
        if plan.failure and self.is_asleep:  # It may do better when awake.
            return plan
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
    def if_awake(self) -> Iterator[bool]:
        """For another thread to read the weights. The engine does not fall asleep meanwhile."""
        with self.falling_asleep:
            yield not self.is_asleep

    @contextmanager
    def watched(self) -> Iterator[Seen]:
        with self.engine.scope(), watching() as watch:
            try:
                yield watch
            finally:
                self._read_first |= watch.read_first - self.rewritten
                self.rewritten |= watch.written

    @contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """Tensors made in and out of inference mode cannot stand for each other."""
        with torch.inference_mode(self._in_inference_mode), torch.no_grad():
            yield

    def unrepeatable(self) -> list[str]:
        """The large tables that loading has computed from their own first values."""
        lost = (self._others.keys() & self.rewritten & self._read_first) - self._first_bytes.keys()
        return [repr(self._others[storage]) for storage in lost]

    def rebuild(self, data_of: Callable[[Place], Tensor]) -> list[Tensor]:
        """As `Blueprint.rebuild`, and what loading wrote beside the parameters is undone too."""
        if lost := self.unrepeatable():
            raise RuntimeError(
                f"Loading has changed {first_few(lost)} for good: restart the engine"
            )
        copy_tensors([self._first_bytes[s] for s in self._first_bytes.keys() & self.rewritten])
        return self.blueprint.rebuild(data_of)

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

        self.rebuild(data_of)

    def note_unprocessed(self) -> None:
        """Without its tensors, which post-processing means to free."""
        self.unprocessed = self.blueprint.snapshot()
        for copy in self.unprocessed:
            if isinstance(copy, dict) and any(map(_is_tensor_type, {*map(type, copy.values())})):
                copy.update({key: Tensor for key, v in copy.items() if isinstance(v, Tensor)})

    def own_tensors(self, *, with_rewritten: bool = False) -> dict[str, Tensor]:
        """Those that come from the checkpoint, or were made after the model was built."""
        others = self._others.keys() - self.rewritten if with_rewritten else self._others.keys()
        tensors = _plain(self.blueprint.reach.walk().tensors)
        return {path: t for path, t in tensors.items() if storage_id(t) not in others}

    def adopt_present_tensors(self) -> None:
        """The engine's own reload may have replaced some, and it now runs with those."""
        now = _plain(self.blueprint.reach.walk().tensors)
        self.homes = {path: now[path].detach() for path in self.homes if path in now}
        blueprint, self.was_written = self.blueprint, False
        loaded, present = [copy.copy() for copy in self.loaded], blueprint.snapshot()
        for number, key in blueprint.differences(blueprint.built, self.loaded):
            if key is ABSENT:
                loaded[number] = present[number]
            elif key in present[number]:
                loaded[number][key] = present[number][key]
        self.loaded = loaded

    def moved(self) -> list[str]:
        """The tensors that the engine has replaced since it loaded them."""
        now = self.blueprint.reach.walk().tensors
        return [
            repr(path)
            for path, home in self.homes.items()
            if path in now and (not is_plain(now[path]) or where(now[path]) != where(home))
        ]

    def _unmapped(self) -> dict[int, Tensor | None]:
        copies = {storage: copy for storage, (_, copy) in self._first_bytes.items()}
        return {storage: copies.get(storage) for storage in self._others if self.is_asleep}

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
