"""From what a caller passes to a `Memory`, refusing whatever is not simply bytes at an address.

This runs on every call and over 100,000 tensors, so each property is read with one `map` over many
of them, and the slow search for a culprit happens only after something is known to be wrong.
"""

from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import chain, repeat
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from weightwire.errors import InvalidInput, first_few
from weightwire.layout.columns import Ints, padded
from weightwire.layout.dtypes import CODE_OF
from weightwire.layout.manifest import Manifest
from weightwire.memory.base import Memory, Placement
from weightwire.memory.regions import HOST, Regions
from weightwire.memory.shard import Shard

_CODES = {getattr(torch, name): code for name, code in CODE_OF.items() if hasattr(torch, name)}
_COMPLEX = [code for dtype, code in _CODES.items() if dtype.is_complex]
_CHUNK = 256  # Few enough tensors to stay in the CPU's cache from one property to the next.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_Boxes = tuple[tuple[int, tuple[int, ...], tuple[int, ...]], ...]  # (row, offset, global shape)


def named_tensors(given: object, *, writable: bool) -> dict[str, Any]:
    if isinstance(given, nn.Module):
        return _state_of(given, writable)
    if isinstance(given, Mapping):
        return dict(given)
    raise InvalidInput(
        f"Expected an nn.Module or a mapping from names to tensors, not {type(given).__name__}"
    )


def is_module(given: object) -> bool:
    return isinstance(given, nn.Module)


def memory_of(named: dict[str, Any]) -> Memory:
    names, tensors, boxes = _flatten(named)
    try:
        storages, table, negated = _read(tensors)
    except (RuntimeError, ValueError):  # Sparse, nested and lazy tensors have no single address.
        _refuse(names, tensors)
    *layout, starts, lengths = table
    if negated or (layout[0] < 0).any():
        _refuse(names, tensors)
    placement = _place(tuple(names), boxes, tuple(column.tobytes() for column in layout))

    # Meta and freed tensors have a shape, and either no address or too small a storage.
    regions = placement.regions
    hollow = ((starts == 0) | (regions.end > starts + lengths)) & (regions.nbytes > 0)
    suspects = hollow | (regions.device != HOST) | np.isin(layout[0], _COMPLEX)
    if any(_fault(tensors[row]) for row in np.flatnonzero(suspects).tolist()):
        _refuse(names, tensors)
    return Memory(placement, storages)


def device_indices(tensors: list[Tensor]) -> Iterable[int]:
    return map(Tensor.get_device, tensors)


def _read(tensors: list[Tensor]) -> tuple[list[torch.UntypedStorage], list[Ints], bool]:
    """The storages, the columns that `_place` takes and then the storages' own, and any negation."""
    storages: list[torch.UntypedStorage] = []
    columns = [array("q") for _ in range(8)]
    negated = False
    for start in range(0, len(tensors), _CHUNK):
        chunk = tensors[start : start + _CHUNK]
        # Holding the storage, not the tensor, survives `parameter.data = other`.
        owners = list(map(Tensor.untyped_storage, chunk))
        storages += owners
        negated |= any(map(Tensor.is_neg, chunk))
        properties = (
            map(_CODES.get, map(attrgetter("dtype"), chunk), repeat(-1)),
            map(Tensor.dim, chunk),
            chain.from_iterable(map(Tensor.size, chunk)),
            chain.from_iterable(map(Tensor.stride, chunk)),
            map(Tensor.data_ptr, chunk),
            device_indices(chunk),
            map(torch.UntypedStorage.data_ptr, owners),
            map(torch.UntypedStorage.nbytes, owners),
        )
        for column, values in zip(columns, properties, strict=True):
            column.fromlist(list(values))
    return storages, [np.array(column, dtype=np.int64) for column in columns], negated


def _state_of(module: nn.Module, writable: bool) -> dict[str, Any]:
    while True:
        module = getattr(module, "_orig_mod", module)
        if not isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            break
        module = module.module
    state = module.state_dict(keep_vars=True)
    if writable:
        _refuse_copies(module, state)
    if not any(wrapper in name for name in state for wrapper in _WRAPPERS):
        return state
    return {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): tensor
        for name, tensor in state.items()
    }


def _refuse_copies(module: nn.Module, state: dict[str, Any]) -> None:
    """A state-dict hook may return copies, and filling those would leave the model as it was."""
    own: list[Tensor] = [*module.parameters(), *module.buffers()]
    known = set(map(id, own))
    others = {
        name: value
        for name, value in state.items()
        if id(value) not in known and isinstance(value, Tensor) and not _fault(value)
    }
    if others:
        storages = {tensor.untyped_storage().data_ptr() for tensor in own if not _fault(tensor)}
        copies = [
            repr(name)
            for name, tensor in others.items()
            if tensor.numel() and tensor.untyped_storage().data_ptr() not in storages
        ]
        if copies:
            raise InvalidInput(
                f"The module's state_dict() gives copies of {first_few(copies)}, so writing them "
                "would not change the module: pass a mapping of the tensors that it computes with"
            )


def _flatten(named: dict[str, Any]) -> tuple[list[str], list[Tensor], _Boxes]:
    if {*map(type, named)} - {str} and (odd := [n for n in named if not isinstance(n, str)]):
        raise InvalidInput(f"Tensors are named by strings, not {first_few(list(map(repr, odd)))}")
    if {*map(type, named.values())} <= {Tensor, nn.Parameter}:
        return list(named), list(named.values()), ()
    names: list[str] = []
    tensors, boxes = [], []
    for name, value in named.items():
        several = isinstance(value, list | tuple) and {*map(type, value)} == {Shard}
        for item in value if several else [value]:
            if isinstance(item, Shard):
                boxes.append((len(names), tuple(item.offset), tuple(item.global_shape)))
            names.append(name)
            tensors.append(item.tensor if isinstance(item, Shard) else item)
    if not all(map(_is_ordinary, {*map(type, tensors)})):
        _refuse(names, tensors)
    return names, tensors, tuple(boxes)


@lru_cache(maxsize=4)
def _place(names: tuple[str, ...], boxes: _Boxes, columns: tuple[bytes, ...]) -> Placement:
    dtype, ndim, sizes, steps, address, device = (np.frombuffer(c, np.int64) for c in columns)
    shape = padded(sizes, ndim, 1)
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


def _is_ordinary(kind: type) -> bool:
    """Subclasses that only add attributes are. Those that wrap others, like DTensor, are not."""
    dispatch: Callable[..., Any] | None = getattr(kind, "__torch_dispatch__", None)
    return issubclass(kind, Tensor) and dispatch is Tensor.__torch_dispatch__


def _fault(tensor: Any) -> str | None:
    if not _is_ordinary(type(tensor)):
        return f"is a {type(tensor).__name__}: pass a plain tensor, or Shards of plain tensors"
    if nn.parameter.is_lazy(tensor):
        return "is not initialised: run the lazy module once first"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "is sparse or nested: pass a dense tensor"
    if tensor.dtype not in _CODES:
        return f"is {tensor.dtype}, which is not supported: pass its bytes as a uint8 tensor"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazily conjugated or negated view: call resolve_conj() and resolve_neg()"
    if tensor.device.type not in ("cpu", "cuda"):
        return f"is on the {tensor.device.type} device: give it memory on a CPU or a CUDA device"
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if tensor.numel() and needed > tensor.untyped_storage().nbytes():
        return "has had its storage freed: pass it while it has memory"
    return None


def _refuse(names: list[str], tensors: list[Any]) -> NoReturn:
    faults = [(name, fault) for name, t in zip(names, tensors, strict=True) if (fault := _fault(t))]
    if not faults:
        raise InvalidInput("These tensors have no address: pass plain CPU or CUDA tensors")
    others = f" ({len(faults) - 1:,} more are not usable either)" if len(faults) > 1 else ""
    raise InvalidInput(f"{faults[0][0]!r} {faults[0][1]}{others}")
