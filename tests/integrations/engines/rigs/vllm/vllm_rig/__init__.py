"""Test only: a vLLM platform plug-in that runs the official wheel on a CPU.

That wheel has no CPU kernels, so `kernels` stands in for them in plain PyTorch. The engine,
scheduler, loaders, models, tensor-parallel sharding and reload code are vLLM's own.
"""

import os


def select_platform():
    """vLLM calls this entry point in each of its processes."""
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # Let ranks share a few cores.
    # Being set lets data-parallel ranks share a NUMA node. Any other value demands thread binding.
    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
    return "vllm_rig.platform.RigPlatform"
