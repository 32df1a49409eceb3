"""Test only: lets the official SGLang wheel start on a CPU. No kernel is replaced."""

import os


def register():
    """SGLang calls this entry point in each of its processes."""
    from sglang_rig import drafts, experts, lora, quantization

    quantization.register()
    experts.allow_expert_parallelism()
    if "RIG_DRAFTS" in os.environ:
        drafts.allow_start()
    if "RIG_LORA" in os.environ:
        lora.do_without_pinned_memory()
