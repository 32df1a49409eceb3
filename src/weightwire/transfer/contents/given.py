"""The tensors that a caller passed to a verb."""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from weightwire.errors import InvalidInput
from weightwire.layout.manifest import require_few_enough
from weightwire.memory.base import Memory

if TYPE_CHECKING:
    from weightwire.memory.tensors import Rows


class Given(NamedTuple):
    memory: Memory
    named: dict[str, Any]
    rows: "Rows"
    is_module: bool


def require_torch() -> None:
    if "torch" not in sys.modules:  # Whoever has tensors has imported it.
        raise InvalidInput(
            "Expected an nn.Module or a mapping from names to torch tensors, or a folder's Path"
        )


def inspect(tensors: object, *, writable: bool) -> Given:
    if isinstance(tensors, str):
        raise InvalidInput(
            f"Expected an nn.Module, a mapping, or for a folder Path({tensors[:80]!r})"
        )
    require_torch()
    from weightwire.memory.modules import is_module, named_tensors
    from weightwire.memory.tensors import flatten, memory_of_rows

    rows = flatten(named := named_tensors(tensors, writable=writable))
    require_few_enough(len(rows.names))  # Looking at so many would take many seconds.
    return Given(memory_of_rows(rows), named, rows, is_module(tensors))
