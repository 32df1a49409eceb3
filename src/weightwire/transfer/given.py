"""The tensors that a caller passed to a verb."""

import sys
from typing import Any, NamedTuple

from weightwire.errors import InvalidInput
from weightwire.memory.base import Memory


class Given(NamedTuple):
    memory: Memory
    named: dict[str, Any]
    is_module: bool


def inspect(tensors: object, *, writable: bool) -> Given:
    if "torch" not in sys.modules:  # Whoever has tensors has imported it.
        raise InvalidInput("Expected an nn.Module or a mapping from names to torch tensors")
    from weightwire.memory.modules import is_module, named_tensors
    from weightwire.memory.tensors import memory_of

    named = named_tensors(tensors, writable=writable)
    return Given(memory_of(named), named, is_module(tensors))
