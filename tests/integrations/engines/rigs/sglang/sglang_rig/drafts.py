"""Lets SGLang start with a draft model. It cannot then answer a request."""

import torch

from sglang_rig.boot import Placeholder


def allow_start():
    from sglang.kernels.ops.kvcache import cache_move

    cache_move.copy_all_layer_kv_cache_cpu = lambda *_: None  # It is called once, to warm it up.
    for name in ("decode_attention_cpu", "extend_attention_cpu"):
        setattr(torch.ops.sgl_kernel, name, Placeholder(name, (), {}))
