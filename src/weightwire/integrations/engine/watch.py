"""Which memory an engine's loading and post-processing use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from weightwire.integrations.engine.places import Place, storage_id
from weightwire.integrations.engine.probes import aten, reads_only_shapes, tensors_in, written_by
from weightwire.memory.tensors import is_ordinary

_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
_MAY_WRITE = frozenset(("data_ptr", "numpy", "__array__", "__dlpack__"))


class Seen(NamedTuple):
    """Storages."""

    used: set[int]
    written: set[int]
    read_first: set[int]


@contextmanager
def watching() -> Iterator[Seen]:
    seen = Seen(set(), set(), set())
    with _Operations(seen), _Escapes(seen):
        yield seen


class _Operations(TorchDispatchMode):
    def __init__(self, seen: Seen) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen = seen

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if reads_only_shapes(func) or (func is aten.copy_.default and _is_onto_itself(args[:2])):
            return func(*args, **kwargs)
        used = _storages(tensors_in(args, kwargs))
        written = _storages(written_by(func, args, kwargs))
        result = func(*args, **kwargs)
        # In inference mode `to` and `reshape` arrive whole, and count as views though they copy.
        if not (func.is_view and used.issuperset(_storages(tensors_in(result, None)))):
            overwrites = func.overloadpacket in _OVERWRITES or "out" in kwargs
            self._seen.read_first.update(
                (used - written if overwrites else used) - self._seen.written
            )
            self._seen.used.update(used)
            self._seen.written.update(written)
        return result


class _Escapes(TorchFunctionMode):
    """The ways round torch's operations, by which Triton's kernels and numpy get at a tensor."""

    def __init__(self, seen: Seen) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in _MAY_WRITE or name == "tolist":
            self._seen.used.update(storages := _storages(list(args[:1])))
            self._seen.written.update(storages if name in _MAY_WRITE else ())
        return func(*args, **(kwargs or {}))


def _storages(tensors: list[Tensor]) -> set[int]:
    with torch._C.DisableTorchFunction():
        return {
            storage_id(t) for t in tensors if is_ordinary(type(t)) and t.layout is torch.strided
        }


def _is_onto_itself(pair: tuple[Any, ...]) -> bool:
    is_plain = all(_storages([each]) for each in pair)
    return is_plain and len({Place.of(storage_id(each), each) for each in pair}) == 1
