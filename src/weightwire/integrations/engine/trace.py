"""Learning a plan from the engine's own loader, which is run on tensors that have no bytes.

A name is direct only if nothing but plain copies ever touch the blocks that it goes into. Any doubt
streams it, which costs bytes and never correctness.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from weightwire.errors import LayoutMismatch, first_few
from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.blueprint import SMALL_BYTES, Blueprint
from weightwire.integrations.engine.places import Part, Place, parts_of, storage_id
from weightwire.integrations.engine.plan import Plan
from weightwire.integrations.engine.probes import (
    CASTABLE,
    Catalog,
    Probe,
    aten,
    on_meta,
    probes_for,
    reads_only_shapes,
    tensors_in,
)
from weightwire.layout.layers import layer_order

log = logging.getLogger(__name__)


def trace(engine: Engine, blueprint: Blueprint, catalog: Catalog) -> Plan:
    """It leaves the model as it is, but nothing may run it meanwhile."""
    blocks = [torch.empty(b.nbytes, dtype=torch.uint8, device="meta") for b in blueprint.blocks]
    tracer = _Tracer(catalog, {storage_id(block): n for n, block in enumerate(blocks)})
    plan, names = tracer.plan, sorted(catalog, key=layer_order)
    with blueprint.put_back():
        tensors = blueprint.rebuild(lambda place: place.over(blocks[place.block]))
        before = blueprint.snapshot()
        try:
            with engine.scope(), tracer:
                plan.result = engine.load_weights(probes_for(catalog, names, tracer))
        except Exception as error:
            log.debug("The loader could not be traced.", exc_info=True)
            return _untraced(blueprint, catalog, f"{type(error).__name__}: {error}")
        for raw, tensor in zip(blueprint.raws, tensors, strict=True):
            if Place.of(tracer.block_of(tensor), tensor) != raw.place:
                path = blueprint.blocks[raw.place.block].path
                return _untraced(blueprint, catalog, f"it gives {path!r} other memory")
            plan.replays |= _differ(vars(tensor), raw.attributes)
        if plan.replays or next(blueprint.differences(before, blueprint.containers), None):
            plan.replays = True
            tracer.stream_kept(blueprint)
            tracer.disturbed.update(blueprint.replaced(tensors))
    return tracer.finish(blueprint)


def replay(engine: Engine, plan: Plan, streamed: Iterator[tuple[str, Tensor]]) -> object:
    """Run the loader once, on all names, after the direct ones have landed."""
    listener, arrived = _Replayed(), dict[str, Tensor]()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name in sorted(plan.catalog, key=layer_order):
            if name not in plan.streamed:
                yield from probes_for(plan.catalog, [name], listener)
                continue
            while name not in arrived:
                arrived.update([next(streamed)])
            yield name, arrived.pop(name)

    with engine.scope():
        return engine.load_weights(weights())


class _Replayed:
    def copied(self, target: Tensor, probe: Probe) -> None:
        """Its bytes are there already."""

    def computed(self, names: frozenset[str], others: list[Tensor]) -> None:
        raise LayoutMismatch(
            f"The loader treats {first_few(sorted(map(repr, names)))} otherwise than when it was "
            "traced: use the engine's own load format for this model"
        )


class _Tracer(TorchDispatchMode):
    def __init__(self, catalog: Catalog, blocks: dict[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plan = Plan(catalog)
        self.disturbed: set[int] = set()
        self._blocks, self._thread = blocks, threading.get_ident()
        self._parts: dict[str, dict[Part, None]] = defaultdict(dict)
        self._places: dict[int, list[Place]] = defaultdict(list)

    def block_of(self, tensor: Tensor) -> int:
        """-1 for a tensor that is not one of the built model's."""
        return self._blocks.get(storage_id(tensor), -1) if tensor.is_meta else -1

    def copied(self, target: Tensor, probe: Probe) -> None:
        if (block := self.block_of(target)) < 0:
            return self.computed(probe.origins, [])
        place, parts = Place.of(block, target), None
        self._note(probe.origins, place)
        # Only this thread's reads of the model can be seen.
        if probe.is_exact and threading.get_ident() == self._thread:
            (name,), own = probe.origins, probe.meta.dtype
            dtypes = {own, target.dtype}
            if probe.dtype in dtypes and (len(dtypes) == 1 or dtypes <= CASTABLE):
                parts = parts_of(place, probe.source, self.plan.catalog[name][0])
        if parts is None:
            torch.broadcast_shapes(target.shape, probe.shape)  # type: ignore[no-untyped-call]
            self.plan.streamed |= probe.origins
        elif parts:
            self._parts[name].update(dict.fromkeys(parts))

    def computed(self, names: frozenset[str], others: list[Tensor]) -> None:
        self.plan.streamed |= names
        self.disturbed.update(map(self.block_of, others))

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if Probe in types:
            return Probe.__torch_dispatch__(func, types, args, kwargs)
        if func.is_view or reads_only_shapes(func):
            return func(*args, **kwargs)
        tensors = tensors_in(args, kwargs)
        if not any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        is_zeroing = func is aten.zero_.default or (func is aten.fill_.Scalar and args[1] == 0)
        if not (is_zeroing and self._zero(args[0])):
            self.disturbed.update(map(self.block_of, tensors))
            self.plan.replays = True
        return on_meta(func, args, kwargs)

    def stream_kept(self, blueprint: Blueprint) -> None:
        """A loader may keep a tensor that it is given, in place of copying it."""
        for _, container in blueprint.reach.walk().containers:
            for value in container.values() if isinstance(container, dict) else container:
                kept = value if isinstance(value, tuple) else (value,)
                self.plan.streamed.update(*(p.origins for p in kept if isinstance(p, Probe)))

    def finish(self, blueprint: Blueprint) -> Plan:
        plan = self.plan
        if any(
            block.is_parameter and block.nbytes > SMALL_BYTES and number not in self._places
            for number, block in enumerate(blueprint.blocks)
        ):  # What it passed over may be for that parameter, and only look odd without bytes.
            plan.streamed |= plan.catalog.keys() - plan.written.keys()
        blocks_of = {name: {p.block for p in places} for name, places in plan.written.items()}
        plan.indirect, count = self.disturbed - {-1}, None
        while count != (count := (len(plan.streamed), len(plan.indirect))):
            plan.indirect.update(*(blocks_of.get(name, ()) for name in plan.streamed))
            plan.streamed.update(name for name, its in blocks_of.items() if its & plan.indirect)
        plan.direct = {n: list(p) for n, p in self._parts.items() if n not in plan.streamed}
        plan.replays |= bool(plan.streamed)
        return plan

    def _note(self, names: frozenset[str], place: Place) -> None:
        self._places[place.block].append(place)
        for name in names:
            self.plan.written.setdefault(name, set()).add(place)

    def _zero(self, tensor: Tensor) -> bool:
        """Whether it can be done before all the copies, as padding can."""
        if (block := self.block_of(tensor)) < 0:
            return False
        span = (place := Place.of(block, tensor)).span
        earlier = (other.span for other in self._places.get(block, ()))
        if any(max(span.start, other.start) < min(span.stop, other.stop) for other in earlier):
            return False
        self.plan.zeroed += [place] if place.nbytes else []
        return True


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() != other.keys() or any(one[key] is not other[key] for key in one)


def _untraced(blueprint: Blueprint, catalog: Catalog, why: str) -> Plan:
    everything = set(range(len(blueprint.blocks)))
    return Plan(catalog, streamed=set(catalog), indirect=everything, replays=True, failure=why)
