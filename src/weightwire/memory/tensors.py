"""From named tensors to a `Memory`, refusing whatever is not simply bytes at an address.

This runs on every call and over 100,000 tensors. So each property is read with one `map` over many
of them, tensors that look as they did recently reuse all that was derived then, and the slow search
for a culprit happens only after something is known to be wrong.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from operator import attrgetter, eq
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from weightwire.errors import InvalidInput, first_few
from weightwire.layout.columns import Ints, ints, padded
from weightwire.layout.dtypes import CODE_OF
from weightwire.layout.manifest import Manifest
from weightwire.memory.accelerator import has_addresses
from weightwire.memory.base import Memory, Placement
from weightwire.memory.collector import collector_paused
from weightwire.memory.dtensors import boxes_of, dtensor_type
from weightwire.memory.regions import HOST, Regions, address_column
from weightwire.memory.shard import Shard

_CODES = {getattr(torch, name): code for name, code in CODE_OF.items() if hasattr(torch, name)}
_CHUNK = 256  # Few enough tensors to stay in the CPU's cache from one property to the next.
_Boxes = list[tuple[int, tuple[int, ...], tuple[int, ...]]]  # (row, offset, global shape)


class Rows(NamedTuple):
    """One plain tensor for each shard."""

    names: list[str]
    tensors: list[Tensor]
    boxes: _Boxes  # For those that came as a `Shard` or a `DTensor`.
    distributed: bool  # Some came as a `DTensor`.


class _Look(NamedTuple):
    """All that matters about a chunk of tensors. Freeing or moving one changes its address."""

    dtypes: list[torch.dtype]
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    addresses: list[int]
    devices: list[int]
    lazy: bool  # Some view's values are not its bytes.


_recent: deque[tuple[list[str], _Boxes, list[_Look], Placement]] = deque(maxlen=8)


def memory_of(named: Mapping[str, Any]) -> Memory:
    return memory_of_rows(flatten(named))


@collector_paused()
def memory_of_rows(rows: Rows, *, remember: bool = True) -> Memory:
    """Tensors that will never be passed again are not worth remembering."""
    names, tensors, boxes, _ = rows
    try:
        # Holding the storage, not the tensor, survives `parameter.data = other`.
        storages = list(map(Tensor.untyped_storage, tensors))
        for old_names, old_boxes, looks, placement in _recent.copy():
            if (names, boxes) == (old_names, old_boxes) and all(map(eq, _looks(tensors), looks)):
                return Memory(placement, storages)
        looks = list(map(_shared, _looks(tensors)))
    except (RuntimeError, ValueError):  # Sparse, nested and lazy tensors have no single address.
        refuse(names, tensors)
    if any(look.lazy or not _CODES.keys() >= set(look.dtypes) for look in looks):
        refuse(names, tensors)
    placement = _place(tuple(names), boxes, looks)

    # Meta and freed tensors have a shape, and either no address or too small a storage.
    starts = address_column(map(torch.UntypedStorage.data_ptr, storages))
    ends = starts + ints(list(map(torch.UntypedStorage.nbytes, storages)))
    suspects = (starts == 0) | (placement.regions.end > ends)
    is_elsewhere = (placement.regions.device != HOST).any()
    if is_elsewhere and not all(map(has_addresses, set(map(attrgetter("device"), tensors)))):
        refuse(names, tensors)
    if any(fault_of(tensors[row]) for row in np.flatnonzero(suspects).tolist()):
        refuse(names, tensors)
    if remember:
        _recent.appendleft((names, boxes, looks, placement))
    return Memory(placement, storages)


def device_indices(tensors: list[Tensor]) -> Iterable[int]:
    return map(Tensor.get_device, tensors)


def _looks(tensors: list[Tensor]) -> Iterator[_Look]:
    for start in range(0, len(tensors), _CHUNK):
        chunk = tensors[start : start + _CHUNK]
        dtypes = list(map(attrgetter("dtype"), chunk))
        conjugated = any(d.is_complex for d in set(dtypes)) and any(map(Tensor.is_conj, chunk))
        yield _Look(
            dtypes,
            list(map(Tensor.size, chunk)),
            list(map(Tensor.stride, chunk)),
            list(map(Tensor.data_ptr, chunk)),
            list(device_indices(chunk)),
            conjugated or any(map(Tensor.is_neg, chunk)),
        )


def _shared(look: _Look) -> _Look:
    """With one object for all equal shapes, or the collector would visit each for ever after."""
    firsts: dict[Any, Any] = {}
    shapes, strides = (list(map(firsts.setdefault, c, c)) for c in (look.shapes, look.strides))
    return look._replace(shapes=shapes, strides=strides)


@collector_paused()
def flatten(named: Mapping[str, Any]) -> Rows:
    if {*map(type, named)} - {str} and (odd := [n for n in named if not isinstance(n, str)]):
        raise InvalidInput(f"Tensors are named by strings, not {first_few(list(map(repr, odd)))}")
    if {*map(type, named.values())} <= {Tensor, nn.Parameter}:
        return Rows(list(named), list(named.values()), [], distributed=False)
    names: list[str] = []
    tensors, boxes, distributed = [], [], False
    dtensor, layouts = dtensor_type(), dict[Any, Any]()
    for name, value in named.items():
        several = isinstance(value, list | tuple) and {*map(type, value)} == {Shard}
        for item in value if several else [value]:
            views: Iterable[tuple[Tensor, tuple[int, ...]]]
            if isinstance(item, dtensor):
                (views, whole), distributed = boxes_of(name, item, layouts), True
            elif isinstance(item, Shard) and item.tensor.shape == item.shape:
                views, whole = [(item.tensor, tuple(item.offset))], tuple(item.global_shape)
            elif isinstance(item, Shard):
                if fault_of(item.tensor):
                    refuse([name], [item.tensor])
                views, whole = item._boxes(), tuple(item.global_shape)
            else:
                names.append(name)
                tensors.append(item)
                continue
            for view, offset in views:
                boxes.append((len(names), offset, whole))
                names.append(name)
                tensors.append(view)
    if not all(map(is_ordinary, {*map(type, tensors)})):
        refuse(names, tensors)
    return Rows(names, tensors, boxes, distributed)


def _place(names: tuple[str, ...], boxes: _Boxes, looks: list[_Look]) -> Placement:
    def every(field: str) -> Iterator[Any]:
        return chain.from_iterable(map(attrgetter(field), looks))

    def column(values: Iterable[int]) -> Ints:
        return np.fromiter(values, dtype=np.int64)

    dtype, ndim = (
        column(map(_CODES.__getitem__, every("dtypes"))),
        column(map(len, every("shapes"))),
    )
    address, device = address_column(every("addresses")), column(every("devices"))
    shape = padded(column(chain.from_iterable(every("shapes"))), ndim, 1)
    steps = column(chain.from_iterable(every("strides")))
    offset, global_shape = np.zeros_like(shape), shape.copy()
    for row, corner, whole in boxes:
        offset[row, : len(corner)], global_shape[row, : len(whole)] = corner, whole
    rows = np.arange(len(names), dtype=np.int64)
    manifest = Manifest(names, dtype, ndim, rows, global_shape, offset, shape)
    strides = padded(steps, ndim, 0) * (shape > 1) * manifest.itemsize[:, None]

    # Only the same view of the same box is a tie: a small view may start where a large one does.
    _, group, counts = np.unique(address, return_inverse=True, return_counts=True)
    sharing = np.flatnonzero((counts[group] > 1) & (shape.prod(axis=1) > 0))
    keys = np.column_stack((address, dtype, ndim, shape, strides, offset, global_shape))[sharing]
    firsts: dict[tuple[int, ...], int] = {}
    tie = rows.copy()
    tie[sharing] = [
        firsts.setdefault(tuple(k), r) for k, r in zip(keys.tolist(), sharing.tolist(), strict=True)
    ]

    manifest = replace(manifest, tie=tie)
    manifest.validate()
    return Placement(manifest, Regions(address, shape, strides, manifest.itemsize, device, rows))


def is_ordinary(kind: type) -> bool:
    """Subclasses that only add attributes are. Those that wrap others, like DTensor, are not."""
    dispatch: Callable[..., Any] | None = getattr(kind, "__torch_dispatch__", None)
    return issubclass(kind, Tensor) and dispatch is Tensor.__torch_dispatch__


def fault_of(tensor: Any) -> str | None:
    if not is_ordinary(type(tensor)):
        return f"is a {type(tensor).__name__}: pass a plain tensor, a DTensor of one, or Shards"
    if nn.parameter.is_lazy(tensor):
        return "is not initialised: run the lazy module once first"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested: pass a dense tensor"
    if tensor.dtype not in _CODES:
        return f"is {tensor.dtype}, which is not supported: pass its bytes as a uint8 tensor"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazily conjugated or negated view: call resolve_conj() and resolve_neg()"
    if not has_addresses(tensor.device):
        return f"is on the {tensor.device.type} device: give it memory on cpu, cuda or xpu"
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if tensor.numel() and needed > tensor.untyped_storage().nbytes():
        return "has had its storage freed: pass it while it has memory"
    return None


def refuse(names: list[str], tensors: list[Any]) -> NoReturn:
    faults = [
        (name, fault) for name, t in zip(names, tensors, strict=True) if (fault := fault_of(t))
    ]
    if not faults:
        raise InvalidInput("These tensors have no address: pass plain ones on cpu, cuda or xpu")
    others = f" ({len(faults) - 1:,} more are not usable either)" if len(faults) > 1 else ""
    raise InvalidInput(f"{faults[0][0]!r} {faults[0][1]}{others}")
