"""The transformers model under what torch.compile, DDP, FSDP2 and checkpointing put around it."""

from typing import Any

import transformers
from torch import nn

from weightwire.errors import InvalidInput

_OLDEST = 5  # Before it, transformers has no table of how checkpoints differ from models.


def unwrapped(model: object) -> Any:
    if int(transformers.__version__.partition(".")[0]) < _OLDEST:
        raise InvalidInput(
            f"This adapter needs transformers {_OLDEST} or later, not {transformers.__version__}: "
            "upgrade it, or pass the model itself to weightwire"
        )
    inner = _inside(model) if isinstance(model, nn.Module) else model
    if not isinstance(inner, transformers.PreTrainedModel):
        raise InvalidInput(
            f"A {type(inner).__name__} is not a transformers model: pass the PreTrainedModel itself"
        )
    return inner


def as_built(module: nn.Module) -> Any:
    """A tree of modules with the same tensors, and the classes and names that they first had.

    transformers finds conversions by class and by path. It takes FSDP2's subclasses for custom
    code, which has none, and so would leave the experts of a sharded model fused.
    """
    module = _inside(module)
    kind = next(k for k in type(module).__mro__ if not _is_from_fsdp(k))
    twin: Any = object.__new__(kind)
    children = {name: c if c is None else as_built(c) for name, c in module._modules.items()}
    vars(twin).update(vars(module), _modules=children)
    return twin


def _inside(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _inside(module.module)
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if (inner := module._modules.get(name)) is not None:
            return _inside(inner)
    return module


def _is_from_fsdp(kind: type) -> bool:
    return any(base.__name__ == "FSDPModule" for base in kind.__mro__)
