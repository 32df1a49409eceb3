"""A model as it was built, to which its modules can be returned for a trace or for another load.

Post-processing replaces parameters, and leaves marks that make a second one do nothing. Undoing
all of that makes an update the same computation as a cold start, for any quantization method.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from weightwire.errors import InvalidInput
from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.places import Place, bytes_of, storage_id
from weightwire.integrations.engine.reach import Container, Reach, is_plain
from weightwire.memory.syscalls import prefer_huge_pages
from weightwire.memory.tensors import fault_of

SMALL_BYTES = 64 << 10  # Scales start at values that mean "not loaded", so theirs are kept.
ABSENT = object()
Snapshot = list[Any]  # A shallow copy of each container.


class Block(NamedTuple):
    """One storage of the model's parameters and persistent buffers."""

    path: str
    nbytes: int
    device: torch.device
    is_parameter: bool
    is_deferred: bool  # The engine left it on `meta`, to quantize as it loads.
    initial: Tensor | None
    storage: "weakref.ref[torch.UntypedStorage]"


class Raw(NamedTuple):
    """A tensor over a block, without its memory."""

    place: Place
    kind: type[Tensor]
    attributes: dict[str, Any]
    number: int

    def made_of(self, data: Tensor) -> Tensor:
        tensor = data if self.kind is Tensor else Tensor._make_subclass(self.kind, data, False)
        vars(tensor).update(self.attributes)
        return tensor


class Blueprint:
    def __init__(self, engine: Engine) -> None:
        self.reach = Reach(engine.model, engine.foreign, engine.bookkeeping)
        self.blocks: list[Block] = []
        self.raws: list[Raw] = []
        found = self.reach.walk()
        numbers: dict[int, int] = {}
        for path, tensor in _state(self.reach):
            if not (is_plain(tensor) or tensor.is_meta) and (fault := fault_of(tensor)):
                raise InvalidInput(f"{path!r} {fault.partition(':')[0]}")
            if numbers.setdefault(storage_id(tensor), len(self.blocks)) == len(self.blocks):
                self.blocks.append(_block(path, tensor, engine.device))
        raw_of: dict[int, Raw] = {}
        for tensor in found.tensors.values():
            block = numbers.get(storage_id(tensor)) if tensor.layout == torch.strided else None
            if block is not None and id(tensor) not in raw_of:
                raw = Raw(Place.of(block, tensor), type(tensor), dict(vars(tensor)), len(raw_of))
                self.raws.append(raw_of.setdefault(id(tensor), raw))
        self.others = {path: t for path, t in found.tensors.items() if id(t) not in raw_of}
        """Tensors that no checkpoint fills, such as tables of positions."""
        self.paths = [path for path, _ in found.containers]
        self.containers = [container for _, container in found.containers]
        self.built = self.snapshot()
        self._sockets: list[tuple[Any, Any, Raw]] = []
        for container, copy in zip(self.containers, self.built, strict=True):
            has_none = not copy or raw_of.keys().isdisjoint(map(id, _values(copy)))
            for key, value in () if has_none else entries(copy):
                if (known := raw_of.get(id(value))) is not None:
                    self._sockets.append((container, key, known))
                    copy[key] = known

    def snapshot(self) -> Snapshot:
        return [_copy(container) for container in self.containers]

    def restore(self, snapshot: Snapshot) -> None:
        ignored = self.reach.ignored
        for container, copy in zip(self.containers, snapshot, strict=True):
            if _same(container, copy):
                continue
            if isinstance(container, list):
                container[:] = copy
            elif isinstance(container, set):
                container.clear()
                container.update(copy)
            else:
                for key in container.keys() - copy.keys() - ignored:
                    del container[key]
                container.update({key: copy[key] for key in copy if key not in ignored})

    def rebuild(self, data_of: Callable[[Place], Tensor]) -> list[Tensor]:
        """Return to the model as it was built, with new tensors. Gives one for each of `raws`."""
        self.restore(self.built)
        tensors = [raw.made_of(data_of(raw.place)) for raw in self.raws]
        for container, key, raw in self._sockets:
            container[key] = tensors[raw.number]
        return tensors

    @contextmanager
    def put_back(self) -> Iterator[None]:
        """Whatever is done to the modules meanwhile is undone."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            self.restore(snapshot)

    def occupants(self) -> Iterator[tuple[Raw, Tensor | None]]:
        """What now stands where each of the built tensors did."""
        for container, key, raw in self._sockets:
            value = _get(container, key)
            yield raw, value if is_plain(value) else None

    def replaced(self, tensors: list[Tensor]) -> set[int]:
        """The blocks of those that `rebuild` gave, and that have since lost their place."""
        return {
            raw.place.block
            for container, key, raw in self._sockets
            if _get(container, key) is not tensors[raw.number]
        }

    def live_blocks(self) -> dict[int, Tensor]:
        """The storages that now stand for the blocks, where they are large enough."""
        blocks: dict[int, Tensor] = {}
        for raw, tensor in self.occupants():
            if tensor is not None and (block := raw.place.block) not in blocks:
                blocks[block] = bytes_of(tensor)
        return {n: each for n, each in blocks.items() if len(each) >= self.blocks[n].nbytes}

    def initialise(self, block: int, memory: Tensor, *, is_loaded: bool) -> Tensor:
        """Give these bytes the block's first values. Padding that no loader writes is zero."""
        built = self.blocks[block]
        if built.initial is not None:
            memory[: built.nbytes].copy_(built.initial)
        elif is_loaded or built.is_deferred or (storage := built.storage()) is None:
            memory.zero_()
        else:
            own = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            memory[: built.nbytes].copy_(own)
        return memory

    def new_block(self, block: int, *, is_loaded: bool) -> Tensor:
        built = self.blocks[block]
        memory = torch.empty(built.nbytes, dtype=torch.uint8, device=built.device)
        return self.initialise(block, memory, is_loaded=is_loaded)

    def differences(self, before: Snapshot, after: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each container's number with each key that differs. Only dicts' keys mean anything."""
        for number, (old, new) in enumerate(zip(before, after, strict=True)):
            if _same(old, new):
                continue
            if not isinstance(old, dict):
                yield number, ABSENT
                continue
            for key in {**old, **new}:
                differs = old.get(key, ABSENT) is not new.get(key, ABSENT)
                if differs and key not in self.reach.ignored:
                    yield number, key


def entries(container: Container) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        return list(container.items())
    return list(enumerate(container)) if isinstance(container, list) else []


def _get(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    return container[key] if key < len(container) else None


def _values(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _copy(container: Container) -> Any:
    return dict(container) if isinstance(container, dict) else container.copy()


def _same(one: Any, other: Any) -> bool:
    """By identity, as tensors compare by value."""
    if len(one) != len(other):
        return False
    if not one or isinstance(one, set):
        return not one or bool(one == other)
    same = all(map(is_, one, other))
    return same and (isinstance(one, list) or all(map(is_, one.values(), other.values())))


def _state(reach: Reach) -> Iterator[tuple[str, Tensor]]:
    for path, module in reach.modules.items():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), tensor


def _block(path: str, tensor: Tensor, device: torch.device) -> Block:
    storage, deferred = tensor.untyped_storage(), tensor.is_meta
    is_kept = storage.nbytes() <= SMALL_BYTES and not deferred
    if not (is_kept or deferred) and tensor.is_cpu:  # Small pages fault in slower than the wire.
        prefer_huge_pages(storage.data_ptr(), storage.nbytes())
    return Block(
        path,
        storage.nbytes(),
        device if deferred else tensor.device,
        isinstance(tensor, nn.Parameter),
        deferred,
        bytes_of(tensor).to("cpu", copy=True) if is_kept else None,
        weakref.ref(storage),
    )
