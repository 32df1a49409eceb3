"""Stand-ins for a version's tensors, which have no bytes and report what a loader does with them.

They are a subclass, and not only a dispatch mode, because some loaders copy in a pool of threads.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from weightwire.integrations.engine.places import Place

aten = torch.ops.aten
Catalog = Mapping[str, tuple[tuple[int, ...], str]]  # As `VersionInfo.tensors`.

CASTABLE = frozenset((torch.float32, torch.float16, torch.bfloat16))
_COPIES = (aten._to_copy.default, aten.clone.default)
# The views that choose elements by their indices, and so mean the same of a copy.
_VIEWS = frozenset(
    (
        *(aten.alias, aten.detach, aten._unsafe_view, aten.view, aten.expand, aten.unfold),
        *(aten.slice, aten.select, aten.split, aten.split_with_sizes, aten.unbind, aten.diagonal),
        *(aten.t, aten.transpose, aten.permute, aten.squeeze, aten.unsqueeze),
    )
)
_AS_IT_IS = nullcontext()
_META = torch.device("meta")
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_READS_ONLY_SHAPES = frozenset(("empty_like", "zeros_like", "ones_like", "full_like"))
_READS_ONLY_SHAPES |= {"new_empty", "new_zeros", "new_ones", "new_full"}


class Listener(Protocol):
    def copied(self, target: Tensor, probe: "Probe") -> None: ...

    def computed(self, names: frozenset[str], others: list[Tensor], written: list[Tensor]) -> None:
        """These names' values went into an operation, with other tensors."""


class Probe(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    listener: Listener
    origins: frozenset[str]
    meta: Tensor
    is_exact: bool  # `meta` is a view of its one origin, whose values it has but for a cast.

    @staticmethod
    def __new__(
        cls: type["Probe"],
        listener: Listener,
        origins: frozenset[str],
        meta: Tensor,
        cast: torch.dtype | None = None,
        *,
        is_exact: bool,
    ) -> "Probe":
        """`cast` is the dtype of one that is a copy, and so contiguous."""
        probe = Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            strides=None if cast else meta.stride(),
            storage_offset=None if cast else meta.storage_offset(),
            dtype=cast or meta.dtype,
            device=_META,
        )
        assert isinstance(probe, Probe)
        vars(probe).update(
            listener=listener, origins=origins, meta=meta, is_exact=is_exact, _cast=cast
        )
        return probe

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """Loaders leave out some of their work for a tensor that admits it."""
        return False

    @property
    def source(self) -> Place:
        return Place.of(0, self.meta)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if is_composite(func):
            return decomposed(func, args, kwargs)
        if func is aten.copy_.default and type(first) is not Probe:
            args[1].listener.copied(first, args[1])
            return first
        is_exact = type(first) is Probe and first.is_exact
        if is_exact and (exact := args[0]._exactly(func, args[1:], kwargs)) is not None:
            return exact
        if reads_only_shapes(func):
            return on_meta(func, args, kwargs)
        tensors = tensors_in(args, kwargs)
        probes = [tensor for tensor in tensors if isinstance(tensor, Probe)]
        listener, names = probes[0].listener, frozenset().union(*(p.origins for p in probes))
        others = [tensor for tensor in tensors if type(tensor) is not Probe]
        written = [tensor for tensor in written_by(func, args, kwargs) if type(tensor) is not Probe]
        listener.computed(names, others, written)
        result = on_meta(func, args, kwargs)
        if func._schema.is_mutable:
            return result
        return tree_map_only(Tensor, lambda t: Probe(listener, names, t, is_exact=False), result)

    def _exactly(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cast = vars(self)["_cast"]
        if func in _COPIES:
            cast, own = kwargs.get("dtype") or self.dtype, self.meta.dtype
            # A cast that has already rounded cannot be left out.
            is_whole = self.dtype in (own, torch.float32)
            if cast != self.dtype and not (is_whole and {cast, own} <= CASTABLE):
                return None
            return Probe(self.listener, self.origins, self.meta, cast, is_exact=True)
        if func.overloadpacket not in _VIEWS or func is aten.view.dtype:
            return None
        try:
            views = func(self.meta, *args, **kwargs)
        except RuntimeError:  # It is a view only of a contiguous copy. A true error comes again.
            return None

        def probe(view: Tensor) -> Probe:
            return Probe(self.listener, self.origins, view, cast, is_exact=True)

        kind = self.is_inference()  # torch wants a view to be of its base's kind.
        with _AS_IT_IS if kind == torch.is_inference_mode_enabled() else torch.inference_mode(kind):
            return probe(views) if isinstance(views, Tensor) else list(map(probe, views))


def probes_for(
    catalog: Catalog, names: Iterable[str], listener: Listener
) -> Iterator[tuple[str, Tensor]]:
    for name in names:
        shape, dtype = catalog[name]
        with torch._C.DisableTorchFunction():  # For speed, as the loader's modes are on.
            meta = torch.empty(shape, dtype=getattr(torch, dtype), device=_META)
            probe = Probe(listener, frozenset([name]), meta, is_exact=True)
        yield name, probe


def nbytes_of(catalog: Catalog, name: str) -> int:
    shape, dtype = catalog[name]
    return math.prod(shape) * int(getattr(torch, dtype).itemsize)


def tensors_in(args: object, kwargs: object) -> list[Tensor]:
    """Among an operation's arguments or results. pytree would take longer than the operation."""
    values: list[Any] = [args, *(kwargs.values() if isinstance(kwargs, dict) else ())]
    for value in values:
        if isinstance(value, list | tuple):
            values += value
    return [value for value in values if isinstance(value, Tensor)]


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    written = [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ())
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in(written, None) if written else []


@cache
def is_composite(func: Any) -> bool:
    """Such an operation arrives whole in inference mode, and calls itself a view if it may be one.

    `to`, `reshape` and `contiguous` are among them.
    """
    name = func.name()
    return bool(
        torch._C._dispatch_has_kernel(name) and func.has_kernel_for_dispatch_key(_COMPOSITE)
    )


def decomposed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func._op_dk(_COMPOSITE, *args, **kwargs)


@cache
def reads_only_shapes(func: Any) -> bool:
    return func.overloadpacket.__name__ in _READS_ONLY_SHAPES


def on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The shape of an operation's result. It writes nothing."""
    if func is aten._local_scalar_dense.default:  # Mostly checks, of the form "if wrong: raise".
        return args[0].dtype is not torch.bool and 1
    if func._schema.is_mutable:
        return kwargs.get("out", args[0]) if func._schema.returns else None

    def hollow(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(Tensor, hollow, (args, kwargs))
    return func(*args, **kwargs | ({"device": _META} if "device" in kwargs else {}))
