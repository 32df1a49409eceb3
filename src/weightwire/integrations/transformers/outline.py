"""`Outline`: a tensor with no values, which follows where a model's memory goes in a conversion.

transformers turns a model into a checkpoint by cutting, joining and transposing tensors, and
copies as it goes. Run on outlines, the same code moves only the boxes that this rank has, and
these stay views. Any other operation is refused, because no view could stand for its result.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from weightwire.errors import InvalidInput, first_few

_QUESTIONS = {"__get__", "__len__", "dim", "numel", "size"}


class Piece(NamedTuple):
    origin: str  # The name in the model's state dict.
    view: Tensor
    offset: tuple[int, ...]


class Outline(Tensor):
    origins: tuple[str, ...]
    pieces: list[Piece]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name in _OPERATIONS:
            return _OPERATIONS[name](*args, **kwargs)
        if name in _QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                answer = func(*args, **kwargs)
            if not isinstance(answer, Tensor):
                return answer
        origins = [repr(origin) for origin in _origins([*args, *kwargs.values()])]
        raise InvalidInput(
            f"The checkpoint's form of {first_few(origins)} is not a view of the model's, because "
            f"transformers applies `{name}` to it: pass the model itself on both sides, which "
            "uses the names in its state_dict()"
        )


def outline(shape: Sequence[int], origins: tuple[str, ...], pieces: list[Piece]) -> Outline:
    made = torch.empty(tuple(shape), device="meta").as_subclass(Outline)
    made.origins, made.pieces = origins, pieces
    return made


def _origins(values: Sequence[Any]) -> tuple[str, ...]:
    found: list[str] = []
    for value in values:
        if isinstance(value, Outline):
            found += value.origins
        elif isinstance(value, list | tuple):
            found += _origins(value)
    return tuple(dict.fromkeys(found))


def _with(values: Sequence[int], dim: int, value: int) -> tuple[int, ...]:
    changed = list(values)
    changed[dim] = value
    return tuple(changed)


def _narrow(whole: Outline, dim: int, start: int, length: int) -> Outline:
    pieces = []
    for origin, view, offset in whole.pieces:
        low, high = max(start, offset[dim]), min(start + length, offset[dim] + view.shape[dim])
        if low < high:
            inside = view.narrow(dim, low - offset[dim], high - low)
            pieces.append(Piece(origin, inside, _with(offset, dim, low - start)))
    return outline(_with(whole.shape, dim, length), whole.origins, pieces)


def _split(whole: Outline, sizes: int | Sequence[int], dim: int = 0) -> tuple[Outline, ...]:
    if isinstance(sizes, int):
        total = whole.shape[dim]
        sizes = [min(sizes, total - start) for start in range(0, total, sizes)]
    return tuple(map(partial(_narrow, whole, dim), accumulate(sizes, initial=0), sizes))


def _chunk(whole: Outline, chunks: int, dim: int = 0) -> tuple[Outline, ...]:
    return _split(whole, -(-whole.shape[dim] // chunks), dim)


def _rearranged(
    whole: Outline, change: Callable[[Tensor], Tensor], axes: Sequence[int | None]
) -> Outline:
    """`axes` says which dimension each of the result's was, or `None` for a new one."""
    shape = whole.shape
    pieces = [
        Piece(origin, change(view), tuple(0 if axis is None else offset[axis] for axis in axes))
        for origin, view, offset in whole.pieces
    ]
    return outline([1 if axis is None else shape[axis] for axis in axes], whole.origins, pieces)


def _squeeze(whole: Outline, dim: int | None = None) -> Outline:
    if dim is None:
        return reduce(_squeeze, reversed(range(whole.ndim)), whole)
    if whole.shape[dim] != 1:
        return whole
    axes = list(range(whole.ndim))
    del axes[dim]
    return _rearranged(whole, lambda view: view.squeeze(dim), axes)


def _unsqueeze(whole: Outline, dim: int) -> Outline:
    axes: list[int | None] = list(range(whole.ndim))
    axes.insert(dim % (len(axes) + 1), None)
    return _rearranged(whole, lambda view: view.unsqueeze(dim), axes)


def _transpose(whole: Outline, dim0: int, dim1: int) -> Outline:
    axes = list(range(whole.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return _rearranged(whole, lambda view: view.transpose(dim0, dim1), axes)


def _unbind(whole: Outline, dim: int = 0) -> tuple[Outline, ...]:
    return tuple(_squeeze(part, dim) for part in _split(whole, 1, dim))


def _cat(parts: Sequence[Outline], dim: int = 0) -> Outline:
    pieces, start = [], 0
    for part in parts:
        for origin, view, offset in part.pieces:
            pieces.append(Piece(origin, view, _with(offset, dim, offset[dim] + start)))
        start += part.shape[dim]
    return outline(_with(parts[0].shape, dim, start), _origins(parts), pieces)


def _stack(parts: Sequence[Outline], dim: int = 0) -> Outline:
    return _cat([_unsqueeze(part, dim) for part in parts], dim)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "cat": _cat,
    "chunk": _chunk,
    "contiguous": lambda whole: whole,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "unbind": _unbind,
    "unsqueeze": _unsqueeze,
}
