"""Learning a plan from the engine's own loader, which is run on tensors that have no bytes.

A name is direct only if nothing but plain copies ever touch the blocks that it goes into. Any doubt
streams it, which costs bytes and never correctness.
"""

import gc
import logging
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.blueprint import SMALL_BYTES, Blueprint
from weightwire.integrations.engine.places import Part, Place, parts_of, storage_id
from weightwire.integrations.engine.plan import Copy, Plan
from weightwire.integrations.engine.probes import (
    CASTABLE,
    Catalog,
    Probe,
    aten,
    decomposed,
    is_composite,
    on_meta,
    probes_for,
    reads_only_shapes,
    tensors_in,
    written_by,
)
from weightwire.layout.layers import layer_order
from weightwire.memory.tensors import is_ordinary

log = logging.getLogger(__name__)

_OF_THE_DEVICE: dict[Any, Callable[[torch.device], object]] = {
    vars(torch._C.TensorBase)[name].__get__: answer
    for name, answer in {
        "device": lambda device: device,
        "is_meta": lambda device: False,
        "is_cpu": lambda device: device.type == "cpu",
        "is_cuda": lambda device: device.type == "cuda",
        "is_xpu": lambda device: device.type == "xpu",
    }.items()
}
_OF_THE_ADDRESS = frozenset((Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage))


def trace(
    engine: Engine,
    blueprint: Blueprint,
    catalog: Catalog,
    unmapped: Mapping[int, Tensor | None] | None = None,
) -> Plan:
    """It leaves the model as it is, but nothing may run it meanwhile.

    `unmapped` has the storages that sleep has taken away, each with a copy if there is one.
    """
    blocks = [torch.empty(b.nbytes, dtype=torch.uint8, device="meta") for b in blueprint.blocks]
    tracer = _Tracer(catalog, blueprint, {storage_id(block): n for n, block in enumerate(blocks)})
    plan, tracer.unmapped = tracer.plan, unmapped or {}
    with blueprint.put_back():
        tensors = blueprint.rebuild(lambda place: place.over(blocks[place.block]))
        before = blueprint.snapshot()
        try:
            with engine.scope(), tracer, _Disguise(tracer, engine.device):
                plan.result = engine.load_weights(tracer.probes())
        except Exception as error:
            log.debug("The loader could not be traced.", exc_info=True)
            return _untraced(blueprint, plan, f"{type(error).__name__}: {error}")
        for raw, tensor in zip(blueprint.raws, tensors, strict=True):
            if Place.of(tracer.block_of(tensor), tensor) != raw.place:
                path = blueprint.blocks[raw.place.block].path
                return _untraced(blueprint, plan, f"it gives {path!r} other memory")
            plan.replays |= _differ(vars(tensor), raw.attributes)
        plan.streamed |= tracer.kept()
        if plan.replays or next(blueprint.differences(before, blueprint.containers), None):
            plan.replays, built = True, set(map(id, tensors))
            views = (t for t in blueprint.reach.walk().tensors.values() if id(t) not in built)
            tracer.disturbed.update(blueprint.replaced(tensors), map(tracer.block_of, views))
    return tracer.finish()


class _Disguise(TorchFunctionMode):
    """Has the model's tensors say where they really are, for loaders pass over those on `meta`."""

    def __init__(self, tracer: "_Tracer", device: torch.device) -> None:
        super().__init__()
        self._tracer, self._device = tracer, device

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        answer = _OF_THE_DEVICE.get(func)
        if (answer or func in _OF_THE_ADDRESS) and args[0].device.type == "meta":
            if answer is None:  # All would be equal, and a kernel given one would crash the GPU.
                raise RuntimeError("it uses a tensor's address")
            # A probe stays on `meta`, which keeps it out of SGLang's pool of threads.
            if type(args[0]) is not Probe:
                return answer(self._tracer.device_of(args[0]) or self._device)
        return func(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    def __init__(self, catalog: Catalog, blueprint: Blueprint, blocks: dict[int, int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.plan = Plan(catalog)
        self.disturbed: set[int] = set()
        self.unmapped: Mapping[int, Tensor | None] = {}
        self._blueprint, self._blocks, self._thread = blueprint, blocks, threading.get_ident()
        self._parts: dict[str, dict[Part, None]] = defaultdict(dict)
        self._places: dict[int, list[Place]] = defaultdict(list)
        self._copies: list[Copy] = []
        self._given: list[weakref.ref[frozenset[str]]] = []
        self._looked_up: set[int] = set()  # Blocks whose first values it read.
        self._is_unsure = False  # It may write more than it was seen to.
        self._has_integer = False  # The last operation gave it a made-up one.
        self._others = {storage_id(t) for t in blueprint.others.values() if _has_storage(t)}
        storages = ((block.storage(), block) for block in blueprint.blocks)
        self._real = {storage._cdata: block for storage, block in storages if storage is not None}
        for number, memory in blueprint.live_blocks().items():
            self._real[storage_id(memory)] = blueprint.blocks[number]

    def probes(self) -> Iterator[tuple[str, Tensor]]:
        catalog = self.plan.catalog
        for name, probe in probes_for(catalog, sorted(catalog, key=layer_order), self):
            assert isinstance(probe, Probe)
            self._given.append(weakref.ref(probe.origins))  # All its views share that.
            yield name, probe

    def kept(self) -> set[str]:
        """A loader may keep a tensor that it is given, anywhere, in place of copying it."""

        def alive() -> set[str]:
            return {name for origins in self._given for name in origins() or ()}

        if (alive() & self._parts.keys()) - self.plan.streamed:  # Cycles may hold them.
            gc.collect()
        return alive()

    def block_of(self, tensor: Tensor) -> int:
        """-1 for a tensor that is not one of the built model's."""
        return self._blocks.get(storage_id(tensor), -1) if tensor.is_meta else -1

    def device_of(self, tensor: Tensor) -> torch.device | None:
        block = self.block_of(tensor)
        return self._blueprint.blocks[block].device if block >= 0 else None

    def copied(self, target: Tensor, probe: Probe) -> None:
        if (block := self.block_of(target)) < 0:
            return self.computed(probe.origins, [target], [target])
        place, source, parts = Place.of(block, target), probe.source, None
        self._note(probe.origins, place)
        if threading.get_ident() != self._thread:  # What else that thread does cannot be seen.
            self._is_unsure = True
        elif probe.is_exact:
            (name,), own = probe.origins, probe.meta.dtype
            dtypes = {own, target.dtype}
            if probe.dtype in dtypes and (len(dtypes) == 1 or dtypes <= CASTABLE):
                parts = parts_of(place, source, self.plan.catalog[name][0])
        if parts is None:
            torch.empty(probe.shape, device="meta").expand(target.shape)  # Raises as a copy does.
            self.plan.streamed |= probe.origins
        elif parts:
            self._parts[name].update(dict.fromkeys(parts))
            self._copies.append((name, source, place.shape))

    def computed(self, names: frozenset[str], others: list[Tensor], written: list[Tensor]) -> None:
        self.plan.streamed |= names
        self.plan.computed |= names
        self._is_unsure |= threading.get_ident() != self._thread
        self._disturb(others, written)
        for tensor in written:
            if (block := self.block_of(tensor)) >= 0:
                self._note(names, Place.of(block, tensor))

    def __torch_dispatch__(
        self, func: Any, types: tuple[type, ...], args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_composite(func):
            with self:
                return decomposed(func, args, kwargs)
        if self._has_integer and func is not aten.fill_.Scalar:
            raise RuntimeError("it chooses what to do by a number in the weights")
        self._has_integer = False
        if func is aten._local_scalar_dense.default and args[0].device.type == "meta":
            if (value := self._first_value(args[0])) is not None:
                return value
            self._is_unsure, dtype = True, args[0].dtype
            self._has_integer = not (dtype.is_floating_point or dtype is torch.bool)
        if Probe in types:
            return Probe.__torch_dispatch__(func, types, args, kwargs)
        if func.is_view or reads_only_shapes(func):
            return func(*args, **kwargs)
        tensors, written = tensors_in(args, kwargs), written_by(func, args, kwargs)
        if not (tensors and (any(t.is_meta for t in tensors) or self._is_live(tensors, written))):
            if self.unmapped:
                args, kwargs = tree_map_only(Tensor, self._readable, (args, kwargs))
            return func(*args, **kwargs)
        is_zeroing = func is aten.zero_.default or (func is aten.fill_.Scalar and args[1] == 0)
        if not (is_zeroing and self._zero(args[0])):
            self._disturb(tensors, written)
        return on_meta(func, args, kwargs)

    def finish(self) -> Plan:
        plan, blocks = self.plan, self._blueprint.blocks
        if any(
            block.is_parameter and block.nbytes > SMALL_BYTES and number not in self._places
            for number, block in enumerate(blocks)
        ):  # What it passed over may be for that parameter, and only look odd without bytes.
            plan.streamed |= plan.catalog.keys() - plan.written.keys()
        if self._is_unsure:
            self.disturbed.update(
                number
                for number, block in enumerate(blocks)
                if plan.covered[number] < (block.nbytes if block.initial is not None else 1)
            )
        self.disturbed |= self._looked_up & self._places.keys()
        if plan.replays or plan.streamed or self.disturbed:
            # The replay comes after the direct names have landed, and must not wipe them.
            plan.replays = True
            self.disturbed |= self._looked_up
            self.disturbed.update(place.block for place in plan.zeroed if self._overlaps(place))
        blocks_of = {name: {p.block for p in places} for name, places in plan.written.items()}
        plan.indirect, count = self.disturbed - {-1}, None
        while count != (count := (len(plan.streamed), len(plan.indirect))):
            plan.indirect.update(*(blocks_of.get(name, ()) for name in plan.streamed))
            plan.streamed.update(name for name, its in blocks_of.items() if its & plan.indirect)
        plan.direct = {n: list(p) for n, p in self._parts.items() if n not in plan.streamed}
        if self._is_unsure:
            plan.copies = {copy for copy in self._copies if copy[0] in plan.direct}
        return plan

    def _note(self, names: frozenset[str], place: Place) -> None:
        self._places[place.block].append(place)
        for name in names:
            self.plan.written.setdefault(name, set()).add(place)

    def _disturb(self, tensors: list[Tensor], written: list[Tensor]) -> None:
        self.plan.replays = True
        self.disturbed.update(map(self.block_of, tensors))
        self.plan.altered.update(map(self.block_of, written))
        self._is_live(tensors, written)

    def _is_live(self, tensors: list[Tensor], written: list[Tensor]) -> bool:
        """Whether it would write the real model, or read a real parameter. Notes which."""
        writes = {storage_id(tensor) for tensor in written if _has_storage(tensor)}
        self.plan.side_effects |= writes & self._others
        for storage in (storage_id(tensor) for tensor in tensors if _has_storage(tensor)):
            if (block := self._real.get(storage)) and (block.is_parameter or storage in writes):
                self.plan.out_of_reach = block.path
                return True
        return not writes.isdisjoint(self._others)

    def _readable(self, tensor: Tensor) -> Tensor:
        if not _has_storage(tensor) or storage_id(tensor) not in self.unmapped:
            return tensor
        if (copy := self.unmapped[storage_id(tensor)]) is None:
            raise RuntimeError("it reads a table that is asleep, so wake the weights first")
        return Place.of(0, tensor).over(copy)

    def _first_value(self, tensor: Tensor) -> object:
        """Of a table that the model was built with, such as which experts are this rank's."""
        number = self.block_of(tensor)
        if number < 0 or number in self._places or number in self.plan.altered:
            return None
        initial = self._blueprint.blocks[number].initial
        if initial is None or any(place.block == number for place in self.plan.zeroed):
            return None
        self._looked_up.add(number)
        return Place.of(number, tensor).over(initial).item()

    def _zero(self, tensor: Tensor) -> bool:
        """Whether it can be done before all the copies, as padding can."""
        if (block := self.block_of(tensor)) < 0 or block in self.disturbed:
            return False
        if self._overlaps(place := Place.of(block, tensor)):
            return False
        self.plan.zeroed += [place] if place.nbytes else []
        return True

    def _overlaps(self, place: Place) -> bool:
        span, spans = place.span, (other.span for other in self._places.get(place.block, ()))
        return any(max(span.start, other.start) < min(span.stop, other.stop) for other in spans)


def _has_storage(tensor: Tensor) -> bool:
    return is_ordinary(type(tensor)) and tensor.layout == torch.strided


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one.keys() != other.keys() or any(one[key] is not other[key] for key in one)


def _untraced(blueprint: Blueprint, so_far: Plan, why: str) -> Plan:
    everything, catalog = set(range(len(blueprint.blocks))), so_far.catalog
    plan = Plan(catalog, streamed=set(catalog), indirect=everything, replays=True, failure=why)
    plan.altered, plan.out_of_reach = so_far.altered, so_far.out_of_reach
    return plan
