"""Dividing a model among trainer ranks that each see all of it, once, and cannot talk.

Every rank deals the tensors out by the same rule, and keeps its own. That is right only if all see
the same tensors in the same order, so each adds an outline of what it saw, for readers to compare.
"""

import hashlib
import heapq
from collections.abc import Iterable, Iterator

import torch

from weightwire.errors import InvalidInput, LayoutMismatch, first_few

Named = tuple[str, torch.Tensor]


def outline_names(ranks: int) -> list[str]:
    return [f"weightwire.outline.{rank}" for rank in range(ranks)]


def share_of(weights: Iterable[Named], rank: int, ranks: int) -> Iterator[Named]:
    """Each tensor goes to the rank that has the fewest bytes so far."""
    loads, outline = [(0, each) for each in range(ranks)], hashlib.sha256()
    seen: set[str] = set()
    for name, tensor in weights:
        if name in seen:  # `publish` would notice only if both went to one rank.
            raise InvalidInput(f"{name!r} comes twice: have the trainer give each tensor once")
        seen.add(name)
        outline.update(repr((name, tuple(tensor.shape), tensor.dtype)).encode())
        load, owner = loads[0]
        heapq.heapreplace(loads, (load + tensor.numel() * tensor.element_size(), owner))
        if owner == rank:
            yield name, tensor
        del tensor  # Or it would stay on the device while the next one is gathered.
    digest = torch.tensor(list(outline.digest()), dtype=torch.uint8, device="cpu")
    yield outline_names(ranks)[rank], digest


def require_one_outline(outlines: dict[str, torch.Tensor]) -> None:
    first, *others = (outlines[name] for name in outline_names(len(outlines)))
    if odd := [str(rank) for rank, each in enumerate(others, 1) if not torch.equal(each, first)]:
        raise LayoutMismatch(
            f"Trainer rank {first_few(odd)} gave other tensors than rank 0, or in another order, "
            "so their shares may not add up: set engine_kwargs.weightwire.spread=false to send "
            "what rank 0 gives"
        )
