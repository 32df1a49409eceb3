"""Hits and misses, as the compilers themselves count them. One that was never imported has none."""

import sys
from collections import Counter

_INDUCTOR = {
    "hits": "fxgraph_cache_hit",
    "misses": "fxgraph_cache_miss",
    "bypasses": "fxgraph_cache_bypass",  # Graphs that cannot be cached.
}
# vLLM loads a whole model, or a piece of its graph, without asking Inductor's cache.
_VLLM = {
    "vllm_hits": ("num_aot_artifacts_loaded", "num_compiled_artifacts_loaded"),
    "vllm_misses": ("num_aot_compiles", "num_inductor_compiles"),
}
NAMES = (*_INDUCTOR, *_VLLM)


def read_counters() -> Counter[str]:
    inductor = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("inductor", {})
    vllm = getattr(sys.modules.get("vllm.compilation.counter"), "compilation_counter", None)
    return Counter(
        {name: inductor.get(theirs, 0) for name, theirs in _INDUCTOR.items()}
        | {name: sum(getattr(vllm, each, 0) for each in theirs) for name, theirs in _VLLM.items()}
    )
