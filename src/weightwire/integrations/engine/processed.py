"""A rank's post-processed tensors as a variant, with the notes that make taking them safe.

A replica that takes them first post-processes blank weights, which gives its modules the same
form. All that was derived from the weights must then be in the tensors, or in the notes.
"""

import enum
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from weightwire.errors import LayoutMismatch, first_few
from weightwire.integrations.engine.blueprint import ABSENT, SMALL_BYTES, Snapshot
from weightwire.integrations.engine.identity import digest
from weightwire.integrations.engine.places import Place, bytes_of, storage_id
from weightwire.integrations.engine.reach import SCALARS, members
from weightwire.integrations.engine.weights import Weights
from weightwire.memory.tensors import fault_of

_LEAST_ADDRESS = 1 << 40
_MOST_COMPRESSION = 32  # From float32 to one bit.
_MAX_DEPTH = 8
_SEE_THROUGH = (dict, list, tuple, set, frozenset, types.FunctionType, types.MethodType)


class Processed:
    """Of a model that has just been post-processed."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._own = weights.own_tensors(with_rewritten=True)
        self.tensors, self._layout = _spans(self._own)
        self._floats: dict[str, tuple[dict[Any, Any], Any]] = {}
        self._opaque: list[str] = []
        self._facts: dict[str, list[tuple[str, str]]] = defaultdict(list)
        seen = set[int]()
        for path, holder, key in _changes(weights, weights.unprocessed, weights.loaded):
            self._describe(path, holder, key, holder.get(key, ABSENT), seen, _MAX_DEPTH)

    def notes(self) -> dict[str, Any]:
        """For the variant's metadata."""
        weights = self._weights
        by_loader = {
            path: holder[key]
            for path, holder, key in _changes(weights, weights.blueprint.built, weights.unprocessed)
            if type(holder.get(key)) in (bool, int, str)
        }
        floats = [float(holder[key]).hex() for holder, key in self._floats.values()]
        return {"form": self._form(), "floats": floats, "by_loader": by_loader}

    def for_serving(self) -> dict[str, Tensor]:
        """Small ones may be a kernel's scratch space, so peers get them as they are now."""
        return {
            name: tensor.to("cpu", copy=True) if len(tensor) <= SMALL_BYTES else tensor
            for name, tensor in self.tensors.items()
        }

    def adopt(self, notes: Mapping[str, Any]) -> None:
        """Raises unless the replica that made the notes has modules of this very form."""
        ours, theirs = self._form(), notes["form"]
        if unlike := sorted(key for key in ours | theirs if ours.get(key) != theirs.get(key)):
            raise LayoutMismatch(f"post-processing depends on the weights, in {first_few(unlike)}")
        for (holder, key), value in zip(self._floats.values(), notes["floats"], strict=True):
            holder[key] = float.fromhex(value)

    def why_not_portable(self) -> str:
        """Where some of the weights may be out of our sight, if anywhere."""
        blueprint, found = self._weights.blueprint, defaultdict[str, int](int)
        for path, tensor in self._own.items():
            is_table = tensor.dtype in (torch.int64, torch.uint64) and tensor.nbytes <= SMALL_BYTES
            if is_table and bool((tensor.view(torch.int64) >= _LEAST_ADDRESS).any()):
                return f"{path!r} seems to hold addresses"
            while path:
                found[path := path.rpartition(".")[0]] += tensor.nbytes
        for block in blueprint.blocks:
            owner = block.path.rpartition(".")[0]
            if block.nbytes > max(SMALL_BYTES, found[owner] * _MOST_COMPRESSION):
                return f"the kernel keeps {block.path!r} to itself"
        return f"{first_few(self._opaque)} cannot be looked into" if self._opaque else ""

    def _form(self) -> dict[str, str]:
        return {"tensors": self._layout} | {key: digest(each) for key, each in self._facts.items()}

    def _describe(
        self, path: str, holder: object, key: Any, value: object, seen: set[int], depth: int
    ) -> None:
        reach, facts = self._weights.blueprint.reach, self._facts[path.rpartition(".")[2]]
        if isinstance(value, Tensor):
            self._opaque += [repr(path)] if value.layout != torch.strided else []
            if not fault_of(value):
                return
        if type(value) is float and isinstance(holder, dict):
            self._floats[path] = holder, key
            facts.append((path, "float"))
        elif isinstance(value, (*SCALARS, type)):
            facts.append((path, value.name if isinstance(value, enum.Enum) else repr(value)))
        else:
            facts.append((path, getattr(value, "__qualname__", type(value).__qualname__)))
            if value is ABSENT or reach.is_end(value) or reach.is_root(value) or id(value) in seen:
                return
            seen.add(id(value))
            container, items = members(value)
            inside = list(items)
            if not (container is not None or inside or _is_see_through(value)):
                self._opaque.append(repr(path))
            for inner, item in inside if depth else ():
                self._describe(f"{path}/{inner}", container, inner, item, seen, depth - 1)


def adopt_loaders_marks(weights: Weights, notes: Mapping[str, Any]) -> None:
    """What the other replica's `load_weights` noted on the modules, for ours has not run."""
    blueprint = weights.blueprint
    containers = dict(zip(blueprint.paths, blueprint.containers, strict=True))
    for path, value in notes["by_loader"].items():
        owner, _, key = path.rpartition(".")
        if not isinstance(container := containers.get(owner), dict):
            raise LayoutMismatch(f"its loader made {path!r}, which has no place here")
        container[key] = value


def _is_see_through(value: object) -> bool:
    return isinstance(value, _SEE_THROUGH) or (callable(value) and hasattr(value, "__name__"))


def _changes(
    weights: Weights, before: Snapshot, after: Snapshot
) -> Iterator[tuple[str, dict[Any, Any], Any]]:
    """The path of each attribute that differs, and where it is now. Tensors have their layout."""
    blueprint = weights.blueprint
    for number, key in blueprint.differences(before, after):
        holder, value = blueprint.containers[number], key is not ABSENT and after[number].get(key)
        if isinstance(holder, dict) and value is not Tensor and not _is_plain(value):
            yield f"{blueprint.paths[number]}.{key}", holder, key


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not fault_of(value)


def _spans(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    """One run of bytes for each storage, whatever views share it, and a digest of those views."""
    views: dict[int, dict[Place, str]] = defaultdict(dict)
    for path in sorted(tensors, key=lambda path: (len(path), path)):
        if tensors[path].numel():
            views[storage_id(tensors[path])].setdefault(Place.of(0, tensors[path]), path)
    spans, layout = {}, []
    for places in views.values():
        name = next(iter(places.values()))
        start = min(place.span.start for place in places)
        spans[name] = bytes_of(tensors[name])[start : max(place.span.stop for place in places)]
        layout += [
            (path, name, p.dtype, p.shape, p.stride, p.span.start - start)
            for p, path in places.items()
        ]
    return spans, digest(layout)
