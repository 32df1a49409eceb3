"""What each engine keys its caches by. The values of the weights have no part in that.

Every tool checks its own entries, so a key that is too wide costs bytes and never correctness.
"""

import importlib
from typing import Any

from weightwire.integrations.compile_caches.facts import digest, version_of

_VLLM = {
    "model_config": ("dtype", "quantization"),
    "cache_config": ("cache_dtype",),
    "parallel_config": (
        "tensor_parallel_size",
        "pipeline_parallel_size",
        "data_parallel_size",
        "enable_expert_parallel",
    ),
}
_SGLANG = (
    *("device", "dtype", "quantization", "kv_cache_dtype", "page_size", "context_length"),
    *("tp_size", "pp_size", "dp_size", "ep_size", "attn_dp_size", "attn_cp_size"),
    *("attention_backend", "prefill_attention_backend", "decode_attention_backend"),
    *("moe_runner_backend", "speculative_algorithm", "enable_lora", "max_lora_rank"),
    *("enable_torch_compile", "torch_compile_max_bs"),
)


def vllm_key(vllm_config: Any) -> dict[str, str]:
    """vLLM's own hashes cover the model's path, so only its `torch` cache is keyed by them."""
    key = {"engine": "vllm", "version": version_of("vllm")}
    for section, names in _VLLM.items():
        config = getattr(vllm_config, section, None)
        key |= {name: str(getattr(config, name, None)) for name in names}
    if chosen := getattr(vllm_config.compilation_config, "cache_dir", ""):
        key["torch.cache_dir"] = str(chosen)
    try:
        key["torch.config"] = digest(vllm_config.compile_factors())
        key["torch.variables"] = digest(importlib.import_module("vllm.envs").compile_factors())
    except (AttributeError, TypeError, ValueError):  # Another version. Its entries still differ.
        key["torch.config"] = str(vllm_config.model_config.model)
    return key


def sglang_key(server_args: Any) -> dict[str, str]:
    """SGLang keys by little but the versions, so these are the arguments that choose kernels."""
    arguments = {name: str(getattr(server_args, name, None)) for name in _SGLANG}
    return {"engine": "sglang", "version": version_of("sglang"), **arguments}
