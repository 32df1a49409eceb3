"""Which memory an engine's loading and post-processing use."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from weightwire.integrations.engine.places import Place, storage_id
from weightwire.integrations.engine.probes import aten, reads_only_shapes, tensors_in
from weightwire.memory.tensors import is_ordinary


class Watch(TorchDispatchMode):
    """A kernel that is launched round torch, as Triton's are, goes unseen."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.used: set[int] = set()
        self.written: set[int] = set()

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (func.is_view or reads_only_shapes(func)):
            tensors = list(filter(_has_storage, tensors_in(args, kwargs)))
            if not (func is aten.copy_.default and _is_onto_itself(tensors)):
                self.used.update(storages := list(map(storage_id, tensors)))
                self.written.update(storages if func._schema.is_mutable else ())
        return func(*args, **kwargs)


def _has_storage(tensor: Tensor) -> bool:
    return is_ordinary(type(tensor)) and tensor.layout == torch.strided


def _is_onto_itself(tensors: list[Tensor]) -> bool:
    return len(tensors) == 2 and len({Place.of(storage_id(each), each) for each in tensors}) == 1
