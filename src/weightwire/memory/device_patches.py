"""Comparing two snapshots where they lie on a device, so that only the changes leave it."""

from typing import Any

import torch
from numpy.typing import NDArray

from weightwire.layout.columns import Ints
from weightwire.memory.device import on_device
from weightwire.memory.regions import View
from weightwire.memory.streams import own_stream


def compare_on_device(
    storages: tuple[Any, Any], old: int, new: int, length: int, word: int, limit: int
) -> tuple[Ints, NDArray[Any]] | None:
    """A `Compare`, once it is given the storages of the old and the new."""
    with own_stream(storages[1].device):
        before, after = (
            on_device(storage, View(address, (length,), word, (word,)))
            for storage, address in zip(storages, (old, new), strict=True)
        )
        differs = before != after
        if int(torch.count_nonzero(differs)) > limit:
            return None
        at = differs.nonzero().view(-1)
        return at.cpu().numpy(), (after[at] - before[at]).cpu().numpy().view(f"<u{word}")
