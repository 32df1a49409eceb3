"""A model's tensors, as views under the names that its checkpoint has."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from weightwire.errors import InvalidInput, LayoutMismatch, first_few
from weightwire.integrations.transformers.outline import Outline, Piece, outline
from weightwire.integrations.transformers.wrappers import as_built, unwrapped
from weightwire.memory.dtensors import dtensor_type, shards_of
from weightwire.memory.modules import named_tensors
from weightwire.memory.shard import Shard
from weightwire.memory.tensors import fault_of
from weightwire.transfer.results import VersionInfo

# Older checkpoints have these, and models now compute them.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def shards(model: nn.Module, *, matching: VersionInfo | None = None) -> dict[str, Any]:
    """Views of all the model's state on this rank, under the names that `save_pretrained` writes.

    With `matching`, from `resolve` or `describe`, the names take that version's form, and a tensor
    of the version that the model has no place for is a `LayoutMismatch`.
    """
    pretrained = unwrapped(model)
    from transformers.core_model_loading import revert_weight_conversion

    state, twin = named_tensors(pretrained, writable=True), as_built(pretrained)
    before = {name: _outline_of(name, tensor) for name, tensor in state.items()}
    if matching is not None:
        twin._weight_conversions = _conversions_of(twin, _names_in(matching))
    after: dict[str, Any] = revert_weight_conversion(twin, dict(before))
    _refuse_losses(before, after)
    if matching is not None:
        after = _prefixed_like(matching.tensors, after, twin.base_model_prefix)
        _refuse_leftovers(matching, after, twin)

    unchanged = {id(made): state[name] for name, made in before.items()}
    return {
        name: unchanged[id(made)] if id(made) in unchanged else _views_in(made)
        for name, made in after.items()
        if made.pieces or id(made) in unchanged
    }


def _outline_of(name: str, tensor: Any) -> Outline:
    distributed = isinstance(tensor, dtensor_type())
    local = tensor._local_tensor if distributed else tensor
    if getattr(local, "is_meta", False):
        raise InvalidInput(
            f"{name!r} is on the meta device: call materialize(model) first, and offload nothing"
        )
    if distributed:
        pieces = [Piece(name, s.tensor.detach(), tuple(s.offset)) for s in shards_of(name, tensor)]
    elif fault := fault_of(tensor):
        raise InvalidInput(f"{name!r} {fault}")
    else:
        pieces = [Piece(name, tensor.detach(), (0,) * tensor.ndim)]
    return outline(tensor.shape, (name,), [piece for piece in pieces if piece.view.numel()])


def _views_in(made: Outline) -> Tensor | list[Shard]:
    if made.pieces[0].view.shape == made.shape:
        return made.pieces[0].view
    return [Shard(view, offset, made.shape) for _, view, offset in made.pieces]


def _refuse_losses(before: Mapping[str, Outline], after: Mapping[str, Outline]) -> None:
    """A pull into a mapping fills what it is given, and would not miss the rest."""
    left = Counter[str]()
    for outlines, sign in ((before, 1), (after, -1)):
        for made in outlines.values():
            for origin, view, _ in made.pieces:
                left[origin] += sign * view.numel()
    if lost := [repr(name) for name, count in left.items() if count]:
        raise InvalidInput(
            f"transformers gives no checkpoint name of its own to all of {first_few(lost)}: pass "
            "the model itself on both sides, which uses the names in its state_dict()"
        )


def _names_in(version: object) -> Collection[str]:
    if not isinstance(version, VersionInfo) or not version.tensors:
        raise InvalidInput(
            "`matching` must list a version's tensors: pass the result of `resolve` or `describe`"
        )
    return version.tensors


def _conversions_of(model: Any, names: Collection[str]) -> list[Any]:
    """Those that `from_pretrained` would use on a checkpoint with these names."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    known = get_model_conversion_mapping(model)
    renamings = [entry for entry in known if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in known if isinstance(entry, loading.WeightConverter)]
    for name in sorted(names):
        loading.rename_source_key(name, renamings, converters)
    return [entry for entry in known if entry.was_used()]


def _prefixed_like(names: Collection[str], ours: dict[str, Any], base: str) -> dict[str, Any]:
    """A base model's checkpoint, as GPT-2's is, lacks the prefix that a model with a head has."""
    if any(name.startswith(f"{base}.") for name in names):
        return ours
    stripped = {name.removeprefix(f"{base}."): made for name, made in ours.items()}
    return stripped if len(stripped) == len(ours) else ours


def _refuse_leftovers(version: VersionInfo, ours: Collection[str], model: Any) -> None:
    spare = re.compile("|".join([*_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]))
    if left := [repr(n) for n in version.tensors if n not in ours and not spare.search(n)]:
        raise LayoutMismatch(
            f"The model has no place for {first_few(left)}: build it with the version's "
            "configuration, or leave out `matching` to take only part of the version"
        )
