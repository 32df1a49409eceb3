"""Times an engine's own loader over the span that weightwire reports for itself.

That is from the built model to the post-processed one. Only the baseline's processes import this.
"""

import sys
import time

from weightwire.integrations.hooks import after_import, wrap

STEPS = {
    "vllm.model_executor.model_loader.default_loader": ("DefaultModelLoader", "load_weights"),
    "vllm.model_executor.model_loader.utils": ("", "process_weights_after_loading"),
    "sglang.srt.model_loader.loader": ("DefaultModelLoader", "load_weights"),
}


def timed(step, *args, **kwargs):
    began = time.perf_counter()
    result = step(*args, **kwargs)
    print(f"The stock loader spent {time.perf_counter() - began} s", flush=True)
    return result


def hook(module, owner, name):
    def act():
        found = sys.modules[module]
        wrap(getattr(found, owner) if owner else found, name, timed)

    after_import(module, act)


for module, (owner, name) in STEPS.items():
    hook(module, owner, name)
