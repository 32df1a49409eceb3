"""Replaces vLLM's CPU platform with one that needs neither compiled kernels nor Triton."""

import os

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class RigPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        """Deny being x86, where vLLM would pick a model runner that needs Triton."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls):
        """Import nothing: the wheel's kernels are for CUDA."""

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Use the rig's worker, and each layer's own PyTorch implementation."""
        vllm_config.parallel_config.worker_cls = "vllm_rig.worker.CPUWorker"
        vllm_config.compilation_config.custom_ops = ["none"]
        super().check_and_update_config(vllm_config)
        # The CPU platform always spawns, in order to bind threads, which the rig does not do.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = os.environ.get("RIG_START_METHOD", "spawn")
