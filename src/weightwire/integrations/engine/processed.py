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
from weightwire.integrations.engine.reach import SCALARS, is_plain, members
from weightwire.integrations.engine.weights import Weights

_LEAST_ADDRESS = 1 << 40
_MOST_COMPRESSION = 32  # From float32 to one bit.
_MAX_DEPTH = 8
_MARKS = (bool, int, float, str, type(None))
_SEE_THROUGH = (dict, list, tuple, set, frozenset, types.FunctionType, types.MethodType)


class Processed:
    """Of a model that has just been post-processed."""

    def __init__(self, weights: Weights) -> None:
        self._weights, blueprint = weights, weights.blueprint
        self._derived = _derived(weights)
        # What the engine has added since, such as its KV cache, is not part of the weights.
        paths, found = weights.homes.keys() | self._derived.values(), blueprint.reach.walk().tensors
        self._own = {path: t for path, t in found.items() if path in paths and is_plain(t)}
        self.tensors, self._layout = _spans(self._own)
        self._floats: dict[str, tuple[dict[Any, Any], Any]] = {}
        self._marks: list[tuple[int, str, str | int, object]] = []
        self._opaque: list[str] = []
        self._facts: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._seen = set[int]()
        for number, key, path, value in _changes(weights, weights.unprocessed, weights.loaded):
            self._describe(path, value, blueprint.containers[number], key)
        built = {
            (key, id(value)) for raw in blueprint.raws for key, value in raw.attributes.items()
        }
        for path, tensor in self._own.items():
            for key, value in vars(tensor).items():
                is_news = (key, id(value)) not in built and key not in weights.engine.bookkeeping
                if is_news and not callable(value):
                    self._describe(f"{path}.{key}", value, vars(tensor), key)
        for number, key, path, value in _changes(weights, blueprint.built, weights.unprocessed):
            if type(key) in (str, int) and type(value) in _MARKS:
                mark = [value.hex()] if type(value) is float else value
                self._marks.append((number, blueprint.paths[number], key, mark))
            else:  # Its names and sets are accounts of what has come, and a replica needs none.
                self._describe(path, value, only_numbers=True)

    def notes(self) -> dict[str, Any]:
        """For the variant's metadata."""
        return {
            "form": self._form(),
            "floats": [float(holder[key]).hex() for holder, key in self._float_holders()],
            "by_loader": self._marks,
            "derived": list(self._derived),
        }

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
        for (holder, key), value in zip(self._float_holders(), notes["floats"], strict=True):
            holder[key] = float.fromhex(value)
        # Or they would pass for the engine's later changes, which outlast an update.
        self._weights.loaded = self._weights.blueprint.snapshot()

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
        facts = {key: digest(sorted(each)) for key, each in self._facts.items()}
        return facts | {"tensors": self._layout}

    def _float_holders(self) -> list[tuple[dict[Any, Any], Any]]:
        return [self._floats[path] for path in sorted(self._floats)]

    def _describe(
        self,
        path: str,
        value: Any,
        holder: object = None,
        key: Any = None,
        depth: int = _MAX_DEPTH,
        *,
        only_numbers: bool = False,
    ) -> None:
        reach = self._weights.blueprint.reach
        if isinstance(value, Tensor):
            self._opaque += [repr(path)] if value.layout != torch.strided else []
            if is_plain(value):
                return
        if type(value) is float and isinstance(holder, dict) and not only_numbers:
            self._floats[path], fact = (holder, key), "float"
        elif isinstance(value, (*SCALARS, type, torch.Size)):
            fact = value.name if isinstance(value, enum.Enum) else repr(value)
        else:
            fact = getattr(value, "__qualname__", type(value).__qualname__)
        if isinstance(value, int | float) or not only_numbers:
            self._facts[path.rpartition(".")[2].partition("/")[0]].append((path, fact))
        if value is ABSENT or reach.is_end(value) or reach.is_root(value):
            return
        if id(value) in self._seen:
            return
        if type(value) is not tuple:  # Equal tuples may be one object, by chance.
            self._seen.add(id(value))
        container, items = members(value)
        inside = list(items)
        if isinstance(value, set | frozenset) and not only_numbers:
            inside = [("", item) for item in value]
        if not (container is not None or inside or _is_see_through(value)) or (
            inside and not depth
        ):
            return self._opaque.append(repr(path))
        for inner, item in inside:
            at = f"{path}/{repr(inner) if isinstance(inner, (*SCALARS, tuple)) else ''}"
            self._describe(at, item, container, inner, depth - 1, only_numbers=only_numbers)


def adopt_loaders_marks(weights: Weights, notes: Mapping[str, Any]) -> None:
    """What the other replica's `load_weights` did beside the blocks, for ours has not run."""
    blueprint = weights.blueprint
    for number, path, key, mark in notes["by_loader"]:
        if blueprint.paths[number : number + 1] != [path]:
            raise LayoutMismatch(f"its loader made {key!r} in {path!r}, which has no place here")
        container: Any = blueprint.containers[number]
        container[key] = float.fromhex(mark[0]) if isinstance(mark, list) else mark
    others = list(blueprint.others.values())
    weights.rewritten.update(storage_id(others[number]) for number in notes["derived"])


def _derived(weights: Weights) -> dict[int, str]:
    """Those of the blueprint's other tensors that loading writes, by their numbers."""
    # Only the trace sees what a loader does in its threads. Without one, any may be among them.
    plan = weights.plan
    written = weights.rewritten | (plan.side_effects if plan else set())
    is_unknown = bool(plan and plan.failure)
    return {
        number: path
        for number, (path, tensor) in enumerate(weights.blueprint.others.items())
        if is_plain(tensor)
        and (storage_id(tensor) in written or (is_unknown and tensor.nbytes <= SMALL_BYTES))
    }


def _is_see_through(value: object) -> bool:
    return isinstance(value, _SEE_THROUGH) or (callable(value) and hasattr(value, "__name__"))


def _changes(
    weights: Weights, before: Snapshot, after: Snapshot
) -> Iterator[tuple[int, Any, str, Any]]:
    """Each container's number, key, path and new value that differs. Tensors have their layout."""
    paths = weights.blueprint.paths
    for number, key in weights.blueprint.differences(before, after):
        if key is ABSENT:
            yield number, key, paths[number], after[number]
        elif (value := after[number].get(key, ABSENT)) is not Tensor and not is_plain(value):
            yield number, key, f"{paths[number]}.{key}", value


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
