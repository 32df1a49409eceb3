"""What a module stands for: its `state_dict()`, without the prefixes that wrappers add."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from weightwire.errors import InvalidInput, first_few
from weightwire.memory.tensors import fault_of

_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


def named_tensors(given: object, *, writable: bool) -> dict[str, Any]:
    if isinstance(given, nn.Module):
        return _state_of(given, writable)
    if isinstance(given, Mapping):
        return dict(given)
    raise InvalidInput(
        f"Expected an nn.Module or a mapping from names to tensors, not {type(given).__name__}"
    )


def is_module(given: object) -> bool:
    return isinstance(given, nn.Module)


def _state_of(module: nn.Module, writable: bool) -> dict[str, Any]:
    while True:
        module = getattr(module, "_orig_mod", module)
        if not isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            break
        module = module.module
    state = module.state_dict(keep_vars=True)
    if writable:
        _refuse_copies(module, state)
    if not any(wrapper in name for name in state for wrapper in _WRAPPERS):
        return state
    return {
        ".".join(part for part in name.split(".") if part not in _WRAPPERS): tensor
        for name, tensor in state.items()
    }


def _refuse_copies(module: nn.Module, state: dict[str, Any]) -> None:
    """A state-dict hook may return copies, and filling those would leave the model as it was."""
    own: list[Tensor] = [*module.parameters(), *module.buffers()]
    known = set(map(id, own))
    others = {
        name: local
        for name, value in state.items()
        if id(value) not in known
        and isinstance(value, Tensor)
        and not fault_of(local := _local(value))
    }
    if others:
        storages = {
            tensor.untyped_storage().data_ptr()
            for tensor in map(_local, own)
            if not fault_of(tensor)
        }
        copies = [
            repr(name)
            for name, tensor in others.items()
            if tensor.numel() and tensor.untyped_storage().data_ptr() not in storages
        ]
        if copies:
            raise InvalidInput(
                f"The module's state_dict() gives copies of {first_few(copies)}, so writing them "
                "would not change the module: pass a mapping of the tensors that it computes with"
            )


def _local(tensor: Tensor) -> Tensor:
    local: Tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor has no memory itself.
    return local
