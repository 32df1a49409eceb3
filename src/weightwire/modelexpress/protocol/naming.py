"""A model's tensors under the names that a stock replica gives them, and whether they match its."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from weightwire.errors import InvalidInput, LayoutMismatch, first_few
from weightwire.layout.columns import ints
from weightwire.layout.manifest import Manifest
from weightwire.memory.modules import named_tensors
from weightwire.memory.tensors import memory_of
from weightwire.modelexpress.protocol.tables import STORAGE_SUFFIX, Table


def stock_named(model: object) -> dict[str, Tensor]:
    """Parameters and then all buffers. A strided tensor stands for its whole storage."""
    if isinstance(model, nn.Module):
        named: Mapping[str, Tensor] = {
            **dict(model.named_parameters(remove_duplicate=False)),
            **dict(model.named_buffers(remove_duplicate=False)),
        }
    else:
        named = named_tensors(model, writable=False)
    if odd := [repr(name) for name, value in named.items() if not isinstance(value, Tensor)]:
        raise InvalidInput(f"A replica's tensors are whole: pass {first_few(odd)} as plain tensors")
    if (
        len(held := memory_of(named).manifest) > len(named)
        or (held.shape != held.global_shape).any()
    ):
        raise InvalidInput("A replica's tensors are whole: pass each DTensor's `to_local()`")
    return dict(map(_as_listed, named.items()))


def listed_by_replica(model: object) -> Manifest:
    """It has each address once, under the first name."""
    memory = memory_of(stock_named(model))
    rows = np.flatnonzero(memory.manifest.own_bytes)
    _, firsts = np.unique(memory.placement.regions.address[rows], return_index=True)
    return memory.manifest.untied(np.sort(rows[firsts]))


def refuse_gaps(into: object) -> None:
    """A whole storage is written. A module's is its own, but a mapping's may hold anything else."""
    given = into.items() if isinstance(into, Mapping) else ()
    if gapped := [
        repr(name)
        for name, tensor in given
        if not tensor.is_contiguous() and tensor.nbytes < tensor.untyped_storage().nbytes()
    ]:
        raise InvalidInput(
            f"A replica sends the whole storage of a strided tensor such as {first_few(gapped)}: "
            "pass `modelexpress.tensors(...)` of the mapping if all of that may be written"
        )


def match(named: Mapping[str, Tensor], flat: Table) -> tuple[dict[str, Tensor], Table]:
    """The tensors that a replica lists, and its table in their shapes."""
    theirs, memory = flat.manifest, memory_of(named)
    ours, regions = memory.manifest, memory.placement.regions
    listed = [row for row in range(len(theirs)) if theirs.own_bytes[row]]
    problems = []
    if absent := [repr(theirs.names[row]) for row in listed if theirs.names[row] not in named]:
        problems.append(f"the destination lacks {first_few(absent)}")
    pairs = [(ours.row_of[theirs.names[row]], row) for row in listed if theirs.names[row] in named]
    problems += [
        f"{ours.names[own]!r} is {ours.show(own)} here and {theirs.show(row)} there"
        for own, row in pairs
        if (ours.dtype[own], regions.nbytes[own]) != (theirs.dtype[row], theirs.own_bytes[row])
    ]
    # A replica lists each address once, so a view that lies within a listed tensor comes with it.
    rows = ints([own for own, _ in pairs])
    order = rows[np.argsort(regions.address[rows])]
    reach = np.append(0, np.maximum.accumulate(regions.end[order]))
    covered = reach[regions.address[order].searchsorted(regions.address, "right")] >= regions.end
    if len(left := np.flatnonzero(~covered & (regions.nbytes > 0))):
        problems.append(f"the source lacks {first_few([repr(ours.names[row]) for row in left])}")
    if problems or not pairs:
        why = first_few(problems, separator="; ") or "it is empty"
        raise LayoutMismatch(
            f"The destination does not fit: {why}; build and post-process it as the source did"
        )
    tensors = {ours.names[own]: named[ours.names[own]] for own, _ in pairs}
    shapes = [tensor.shape for tensor in tensors.values()]
    shaped = Manifest.of_whole(list(tensors), ours.dtype[rows].tolist(), shapes)
    return tensors, flat.take(listed)._replace(manifest=shaped)


def _as_listed(item: tuple[str, Tensor]) -> tuple[str, Tensor]:
    name, tensor = item
    if tensor.is_contiguous():
        return item
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return name + STORAGE_SUFFIX, whole.set_(tensor.untyped_storage())
