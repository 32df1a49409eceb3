"""Rules: how one rank's part of a Megatron parameter lies in the checkpoint's tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from weightwire.errors import InvalidInput
from weightwire.memory.shard import Shard


@dataclass(frozen=True, eq=False)
class Part:
    """What this rank has of a parameter or a buffer."""

    name: str  # With the numbers that its layer and its expert have in the whole model.
    tensor: Tensor
    rank: int  # In the tensor-parallel group, which for a routed expert is the experts' own.
    ranks: int
    config: Any  # The model's TransformerConfig.


Views = Mapping[str, Tensor | Shard | list[Shard]]
Rule = Callable[[Part], Views]


def whole(name: str) -> Rule:
    return lambda part: {name: Shard(part.tensor, (0,) * part.tensor.ndim, part.tensor.shape)}


def split(*names: str, dim: int) -> Rule:
    """Each rank has an equal share along `dim` of each of these tensors, one after the other."""

    def rule(part: Part) -> Views:
        tensor = part.tensor
        if not names or not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] % len(names):
            raise InvalidInput(
                f"{part.name!r} has the shape {tuple(tensor.shape)}, which does not split into "
                f"{len(names)} along dimension {dim}: correct its entry in `mapping`"
            )
        views = {}
        for name, view in zip(names, tensor.chunk(len(names), dim), strict=True):
            offset, shape = [0] * view.ndim, list(view.shape)
            offset[dim], shape[dim] = part.rank * shape[dim], part.ranks * shape[dim]
            views[name] = Shard(view, offset, shape)
        return views

    return rule


def norm(name: str) -> Rule:
    def rule(part: Part) -> Views:
        if part.config.layernorm_zero_centered_gamma:
            _refuse(part, "with layernorm_zero_centered_gamma, its values are less by one")
        return whole(name)(part)

    return rule


def gated(gate: str, up: str) -> Rule:
    def rule(part: Part) -> Views:
        if not part.config.gated_linear_unit:
            _refuse(part, "without gated_linear_unit, it has no gate")
        return split(gate, up, dim=0)(part)

    return rule


def vocabulary(name: str, size: int) -> Rule:
    """Rows from `size` on are padding. A rank may have nothing else, and then an empty shard."""

    def rule(part: Part) -> Views:
        rows, columns = part.tensor.shape
        start = min(part.rank * rows, size)
        return {name: Shard(part.tensor[: size - start], (start, 0), (size, columns))}

    return rule


def interleaved(query: str, key: str, value: str) -> Rule:
    """The rows go group by group: its query heads, its key head, its value head.

    Ranks take equal runs of those rows. With more ranks than groups, a run may end within a head.
    """

    def rule(part: Part) -> Views:
        config, (rows, *columns) = part.config, part.tensor.shape
        groups, head = config.num_query_groups, config.kv_channels
        heights = {query: config.num_attention_heads // groups * head, key: head, value: head}
        period = sum(heights.values())
        if config.rotary_interleaved:
            _refuse(part, "with rotary_interleaved, the rows of each head are in another order")
        if rows * part.ranks != groups * period:
            _refuse(part, "it has other rows than queries, keys and values, such as an output gate")

        first, last = part.rank * rows, (part.rank + 1) * rows
        views: dict[str, list[Shard]] = {}
        for group in range(first // period, -(-last // period)):
            top = group * period
            for name, height in heights.items():
                low, high = max(top, first), min(top + height, last)
                if low < high:
                    offset = (group * height + low - top, *[0] * len(columns))
                    view = part.tensor[low - first : high - first]
                    shard = Shard(view, offset, (groups * height, *columns))
                    views.setdefault(name, []).append(shard)
                top += height
        return views

    return rule


def _refuse(part: Part, why: str) -> NoReturn:
    raise InvalidInput(
        f"{part.name!r} is not as Llama and Qwen checkpoints have it: {why}; "
        "give it an entry in `mapping`"
    )
