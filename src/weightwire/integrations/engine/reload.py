"""Loading a model anew from its blueprint, one module at a time, so that it needs little memory.

The engine's own post-processing runs. Each module gets its bytes just before its turn, and right
after it the results are copied to where the last load's are, so that no address changes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from weightwire.errors import LayoutMismatch, first_few
from weightwire.integrations.engine.blueprint import ABSENT
from weightwire.integrations.engine.places import Place, storage_id
from weightwire.integrations.engine.reach import is_plain
from weightwire.integrations.engine.weights import Weights, where
from weightwire.memory.copies import copy_tensors

_PROCESS = "process_weights_after_loading"


class Reload:
    """Making one returns the model to how it was built. Then load it, and call `process`."""

    def __init__(self, weights: Weights, fill: Callable[[int], Tensor], at_once: set[int]) -> None:
        """`fill` makes a block. Those in `at_once` are made now, for the loader to use."""
        self._weights, self._fill, blueprint = weights, fill, weights.blueprint
        self._paths = {id(module): path for path, module in blueprint.reach.modules.items()}
        self._waiting: dict[int, list[tuple[Tensor, Place]]] = defaultdict(list)
        self._block_of: dict[int, int] = {}
        self._rehomed: dict[Place, str] = {}
        self._in_homes = set(map(storage_id, weights.homes.values()))
        for raw, tensor in zip(blueprint.raws, weights.rebuild(self._shape_only), strict=True):
            self._waiting[raw.place.block].append((tensor, raw.place))
            self._block_of[id(tensor)] = raw.place.block
        self._quantized = [m for m in blueprint.reach.modules.values() if _method_of(m)]
        can_wait = set[int]()
        for module in self._quantized:
            if weights.engine.reads_early(module):
                at_once = at_once | self._blocks_in(module, recurse=True)
            can_wait |= self._blocks_in(module, recurse=False)
        self._make(self._waiting.keys() - (can_wait - at_once))

    def process(self) -> None:
        for tensor, _ in (each for tensors in self._waiting.values() for each in tensors):
            tensor.data = tensor.data.new_empty(0)  # Whoever reads it out of turn then fails.
        methods = {id(method): method for method in map(_method_of, self._quantized)}
        own = {key: vars(method).get(_PROCESS, ABSENT) for key, method in methods.items()}
        try:
            for method in methods.values():
                vars(method)[_PROCESS] = partial(self._in_turn, getattr(method, _PROCESS))
            self._weights.engine.process()
        finally:
            for key, method in methods.items():
                vars(method).pop(_PROCESS, None)
                vars(method).update({} if own[key] is ABSENT else {_PROCESS: own[key]})
        self._make(set(self._waiting))
        homes = self._weights.homes
        now = self._weights.blueprint.reach.walk().tensors if homes else {}
        if unlike := [repr(path) for path in sorted(homes.keys() - self._rehome_all(now))]:
            raise LayoutMismatch(
                f"With these weights, post-processing gives {first_few(unlike)} another form: "
                "restart the engine at this version"
            )

    def _in_turn(self, process: Callable[..., Any], layer: nn.Module, *args: Any) -> Any:
        self._make(self._blocks_in(layer, recurse=True))
        result = process(layer, *args)
        if self._weights.homes and (path := self._paths.get(id(layer))) is not None:
            self._rehome_all(self._weights.blueprint.reach.walk({path: layer}).tensors)
        return result

    def _rehome_all(self, tensors: dict[str, Tensor]) -> set[str]:
        """Returns the paths of those that are now at home."""
        homes = self._weights.homes
        found = {path: t for path, t in tensors.items() if path in homes and is_plain(t)}
        for path, tensor in found.items():
            # A later step may have made it a view of one that was already at home.
            if storage_id(tensor) in self._in_homes and where(tensor) != where(homes[path]):
                tensor.data = tensor.data.clone()
        return {path for path, tensor in found.items() if self._rehome(path, tensor)}

    def _rehome(self, path: str, tensor: Tensor) -> bool:
        home = self._weights.homes[path]
        if (tensor.shape, tensor.dtype, tensor.device) != (home.shape, home.dtype, home.device):
            return False
        if where(tensor) != (place := where(home)) and home.numel():
            if self._rehomed.setdefault(place, path) == path:
                copy_tensors([(home, tensor)])
            elif not torch.equal(*(t.flatten().view(torch.uint8) for t in (home, tensor))):
                return False  # Two that were equal at the start, and have been one since.
            tensor.data = home
        return True

    def _blocks_in(self, module: nn.Module, *, recurse: bool) -> set[int]:
        tensors = (*module.parameters(recurse), *module.buffers(recurse))
        return {self._block_of[id(tensor)] for tensor in tensors if id(tensor) in self._block_of}

    def _make(self, blocks: set[int]) -> None:
        for block in sorted(self._waiting.keys() & blocks):
            memory = self._fill(block)
            for tensor, place in self._waiting.pop(block):
                del self._block_of[id(tensor)]
                tensor.data = place.over(memory)

    def _shape_only(self, place: Place) -> Tensor:
        device = self._weights.blueprint.blocks[place.block].device
        return torch.empty((), dtype=place.dtype, device=device).expand(place.shape)


@contextmanager
def keeping_later_changes(weights: Weights) -> Iterator[None]:
    """Around a reload of a model that runs: what the engine has added since its load stays."""
    blueprint = weights.blueprint
    current = blueprint.snapshot()
    later = list(blueprint.differences(weights.loaded, current))
    try:
        yield
        if weights.engine.keeps_scales():
            _require_same_scales(weights)
    except BaseException:
        blueprint.restore(current)
        raise
    weights.loaded, merged = blueprint.snapshot(), blueprint.snapshot()
    for number, key in later:
        if key is ABSENT:
            merged[number] = current[number]
        elif key in current[number]:
            merged[number][key] = current[number][key]
        else:
            merged[number].pop(key, None)
    blueprint.restore(merged)


def _require_same_scales(weights: Weights) -> None:
    blueprint = weights.blueprint
    containers: list[Any] = blueprint.containers
    changed = [
        repr(f"{blueprint.paths[number]}.{key}")
        for number, key in blueprint.differences(weights.loaded, containers)
        if isinstance(key, str) and "scale" in key and type(containers[number].get(key)) is float
        if containers[number][key] != weights.loaded[number].get(key)
    ]
    if changed:
        raise LayoutMismatch(
            f"These weights change {first_few(changed)}, of which captured graphs have the old "
            "value: restart the engine at this version, or update it to the last one"
        )


def _method_of(module: nn.Module) -> Any:
    method = getattr(module, "quant_method", None)
    return method if hasattr(method, _PROCESS) and hasattr(method, "__dict__") else None
