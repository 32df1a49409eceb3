"""A rank's Megatron model, as views under the names that a Hugging Face checkpoint has."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import Tensor, nn

from weightwire.errors import InvalidInput, first_few
from weightwire.integrations.megatron.names import TIED, built_in
from weightwire.integrations.megatron.parts import chunks_of, parts_of
from weightwire.integrations.megatron.rules import Part, Rule, whole
from weightwire.memory.dtensors import dtensor_type
from weightwire.memory.shard import Shard
from weightwire.memory.tensors import fault_of

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def shards(
    model: nn.Module | Sequence[nn.Module],
    *,
    vocab_size: int | None = None,
    mapping: Mapping[str, str | Rule | None] | None = None,
) -> dict[str, list[Shard]]:
    """Views of all the model's state on this rank. `vocab_size` is the size without padding.

    `mapping` adds to the built-in one, and wins over it. Its keys are Megatron's names, with `*`
    for each number. A value is the checkpoint's name of a tensor that every rank has whole, a
    `split`, a function from a `Part` to views by name, or `None` to leave the tensor out.
    """
    views: defaultdict[str, list[tuple[Part, Shard]]] = defaultdict(list)
    added = {pattern: _rule(pattern, entry) for pattern, entry in (mapping or {}).items()}
    unmapped = []
    for chunk in chunks_of(model):
        rules = built_in(chunk, _true_size(vocab_size, chunk.vocab_size)) | added
        for part in parts_of(chunk):
            pattern = _NUMBER.sub("*", part.name)
            if pattern not in rules:
                unmapped.append(repr(part.name))
            elif rule := rules[pattern]:
                for name, found in _views_by(rule, part).items():
                    views[name] += [(part, shard) for shard in found]
    if unmapped:
        raise InvalidInput(
            f"There is no checkpoint name for {first_few(unmapped)}: give each an entry in "
            "`mapping`, with * for its numbers, or map it to None to leave it out"
        )
    for name, held in views.items():
        _refuse_namesakes(name, held)
    return {name: [shard for _, shard in held] for name, held in views.items()}


def _rule(pattern: object, entry: object) -> Rule | None:
    if not isinstance(pattern, str) or _NUMBER.search(pattern):
        raise InvalidInput(
            f"The key {pattern!r} in `mapping` can match nothing: write a parameter's name, with * "
            "for each number"
        )
    if isinstance(entry, str):
        return whole(entry)
    if entry is None or callable(entry):
        return entry
    raise InvalidInput(
        f"The entry for {pattern!r} in `mapping` is a {type(entry).__name__}: give a name, a "
        "split(), a function or None"
    )


def _true_size(given: int | None, padded: int) -> int:
    if given is not None and not (isinstance(given, int) and 0 < given <= padded):
        raise InvalidInput(
            f"vocab_size={given!r} does not fit the model's {padded:,} rows: give the size in the "
            "Hugging Face configuration, and build the model with at least as many"
        )
    return given or padded


def _detached(part: Part) -> Part:
    if isinstance(part.tensor, dtensor_type()):
        raise InvalidInput(
            f"{part.name!r} is a DTensor, and this adapter knows only Megatron's own parallelism: "
            "wrap the model in Megatron's DistributedDataParallel instead of FSDP"
        )
    if fault := fault_of(part.tensor):
        raise InvalidInput(f"{part.name!r} {fault}")
    return replace(part, tensor=part.tensor.detach())


def _numbered(name: str, part: Part) -> str:
    numbered = name
    for number in _NUMBER.findall(part.name):
        numbered = numbered.replace("*", number, 1)
    if "*" in numbered:
        raise InvalidInput(
            f"{name!r} has more * than {part.name!r} has numbers: correct its entry in `mapping`"
        )
    return numbered


def _views_by(rule: Rule, part: Part) -> dict[str, list[Shard]]:
    given = rule(_detached(part))
    named = given.items() if isinstance(given, Mapping) else ()
    views = {_numbered(name, part): _as_shards(found) for name, found in named}
    memory = part.tensor.untyped_storage().data_ptr()
    shards = list(chain.from_iterable(views.values()))
    if not shards or not all(
        isinstance(shard, Shard) and shard.tensor.untyped_storage().data_ptr() == memory
        for shard in shards
    ):
        raise InvalidInput(
            f"The rule for {part.name!r} must give views of it, as tensors or Shards by name: a "
            "copy would go stale as a source, and leave the model unchanged as a destination"
        )
    return views


def _as_shards(found: Any) -> list[Any]:
    """Always `Shard`s, so that `publish` insists on being told the rank."""
    if isinstance(found, Tensor):
        found = Shard(found, (0,) * found.ndim, found.shape)
    return found if isinstance(found, list) else [found]


def _refuse_namesakes(name: str, held: list[tuple[Part, Shard]]) -> None:
    """As a destination, two tensors with one name would both be filled with the same values."""
    owners: dict[Sequence[int], str] = {}
    for part, shard in held:
        owner = owners.setdefault(shard.offset, part.name)
        if owner != part.name and {owner, part.name} != TIED:
            raise InvalidInput(
                f"{owner!r} and {part.name!r} are both mapped to {name!r}: give each a name of "
                "its own in `mapping`, with a * for each of its numbers"
            )
