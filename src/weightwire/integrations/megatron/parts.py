"""One rank's tensors, under names that do not depend on the parallelism or the kind of experts.

Megatron numbers layers and experts from 0 on every rank. Nothing here communicates, or imports it.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from weightwire.errors import InvalidInput
from weightwire.integrations.megatron.rules import Part
from weightwire.memory.tensors import fault_of

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
_SEQUENTIAL = re.compile(r"local_experts\.(?P<expert>\d+)\.(?P<name>.+)")
_GROUPED = re.compile(r"(?P<name>linear_fc[12]\.(?:weight|bias))(?P<expert>\d+)")
_EXPERTS = "mlp.experts."


def chunks_of(model: object) -> list[Any]:
    """The `GPTModel`s under DistributedDataParallel and Float16Module."""
    chunks = []
    chunk: Any
    for chunk in model if isinstance(model, list | tuple | nn.ModuleList) else [model]:
        while isinstance(getattr(chunk, "module", None), nn.Module):
            chunk = chunk.module
        if not all(hasattr(chunk, name) for name in ("decoder", "pg_collection", "vocab_size")):
            raise InvalidInput(
                f"A {type(chunk).__name__} is not a megatron-core GPTModel: pass one, or the list "
                "of them that virtual pipelining gives"
            )
        chunks.append(chunk)
    if not chunks:
        raise InvalidInput("The list of model chunks is empty: pass this rank's GPTModel")
    return chunks


def parts_of(chunk: Any) -> Iterator[Part]:
    def part(name: str, tensor: Tensor, group: Any) -> Part:
        return Part(name, tensor, group.rank(), group.size(), chunk.config)

    for name, tensor in _state_of(chunk):
        if not (inside := _LAYER.fullmatch(name)):
            yield part(name, tensor, chunk.tp_group)
            continue
        layer, rest = chunk.decoder.layers[int(inside[1])], inside[2]
        prefix = f"decoder.layers.{layer.layer_number - 1}."
        if not rest.startswith(_EXPERTS):
            yield part(prefix + rest, tensor, chunk.tp_group)
            continue
        for own, view in _by_expert(layer.mlp, rest.removeprefix(_EXPERTS), tensor):
            yield part(prefix + _EXPERTS + own, view, layer.mlp.experts.tp_group)


def _state_of(chunk: Any) -> Iterator[tuple[str, Tensor]]:
    """As `state_dict()`, without the extra state that Transformer Engine pickles on each call."""
    for path, module in chunk.named_modules():
        # Float16Module casts the router's bias, and the next forward pass would move it back.
        if restore := getattr(module, "_maintain_float32_expert_bias", None):
            restore()
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".removeprefix("."), tensor


def _by_expert(moe: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    numbers, hidden = moe.local_expert_indices, moe.config.hidden_size
    if found := _SEQUENTIAL.fullmatch(name) or _GROUPED.fullmatch(name):
        yield f"{numbers[int(found['expert'])]}.{found['name']}", tensor
    elif name in ("weight1", "weight2") and not fault_of(tensor):
        # The legacy GroupedMLP: whatever its shape says, one transposed matrix after another.
        shape = (hidden, -1) if name == "weight1" else (-1, hidden)
        for number, matrix in zip(numbers, tensor.detach().view(len(numbers), *shape), strict=True):
            yield f"{number}.linear_fc{name[-1]}.weight", matrix.T
    else:
        yield name, tensor
