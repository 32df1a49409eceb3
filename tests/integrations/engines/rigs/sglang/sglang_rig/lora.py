"""SGLang's PyTorch backend for LoRA asks for pinned memory, which only an accelerator has."""

import functools

import torch


def do_without_pinned_memory():
    torch.Tensor.pin_memory = torch.Tensor.clone
    for name in ("tensor", "zeros"):
        setattr(torch, name, functools.partial(_unpinned, getattr(torch, name)))


def _unpinned(make, *args, pin_memory=False, **kwargs):
    return make(*args, **kwargs)
