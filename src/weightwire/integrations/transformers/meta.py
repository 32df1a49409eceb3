"""Memory for a model that was built on `meta`, with all that a checkpoint does not supply.

`to_empty()` alone unties the head and leaves rotary frequencies as garbage, and the model then
gives wrong logits without an error.
"""

import re
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from weightwire.errors import InvalidInput, first_few
from weightwire.integrations.transformers.wrappers import unwrapped
from weightwire.memory.dtensors import dtensor_type

_Model = TypeVar("_Model", bound=nn.Module)


def materialize(model: _Model, device: torch.device | str = "cpu") -> _Model:
    """Make the model as `from_pretrained` would leave it, but for its weights, which are unset."""
    pretrained = unwrapped(model)
    # Not `all`: a few models make some parameters on the CPU whatever the default device is.
    if not any(parameter.is_meta for parameter in pretrained.parameters()):
        raise InvalidInput(
            "The model already has memory, and its values would be lost: build it under "
            "torch.device('meta'), or use it as it is"
        )
    with torch.inference_mode(False):  # Inference tensors do not count their writes.
        _keep_in_float32(pretrained)
        pretrained.to_empty(device=device)
        pretrained.tie_weights()
        _compute_buffers(pretrained)
    return model.eval()


def _keep_in_float32(model: Any) -> None:
    """`from_pretrained` spares some tensors the model's dtype, and `from_config` does not."""
    for pattern, dtype in model._get_dtype_plan(model.dtype).items():
        kept = re.compile(pattern.replace("*", ".*"))
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.dtype == dtype or not tensor.is_floating_point() or not kept.search(name):
                continue
            if isinstance(tensor, dtensor_type()):
                raise InvalidInput(
                    f"transformers keeps {name!r} in {dtype}, but it was sharded as "
                    f"{tensor.dtype}: convert it before sharding, or build the model in float32"
                )
            tensor.data = tensor.data.to(dtype)


def _compute_buffers(model: Any) -> None:
    """Run the model's own initialiser, which passes over the tensors that are marked as done."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module in model.modules():
        module._is_hf_initialized = False
    buffers: dict[str, Tensor] = dict(model.named_non_persistent_buffers())
    writes = {name: buffer._version for name, buffer in buffers.items()}
    model.initialize_weights()
    now = dict(model.named_non_persistent_buffers())
    unset = [
        repr(name)
        for name, buffer in buffers.items()
        if buffer is now.get(name) and buffer._version == writes[name] and buffer.numel()
    ]
    if unset:
        raise InvalidInput(
            f"No checkpoint has {first_few(unset)}, and the model's _init_weights() does not set "
            "them: build this model on a real device, not on meta"
        )
