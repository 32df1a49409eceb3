"""Times an engine's own loader over the span that weightwire reports for itself.

That is from the built model to the post-processed one. For either, memory is warmed just before.
"""

import sys
import time

from fresh_memory import warm

from weightwire.integrations.hooks import after_import, wrap

VLLM, SGLANG = "vllm.model_executor.model_loader", "sglang.srt.model_loader.loader"


def timed(step, *args, **kwargs):
    began = time.perf_counter()
    result = step(*args, **kwargs)
    print(f"The stock loader spent {time.perf_counter() - began} s", flush=True)
    return result


def then_warm(build, *args, **kwargs):
    model = build(*args, **kwargs)
    print(f"Warming took {warm()} s", flush=True)
    return model


def hook(module, owner, name, around):
    def act():
        found = sys.modules[module]
        wrap(getattr(found, owner) if owner else found, name, around)

    after_import(module, act)


hook(f"{VLLM}.base_loader", "BaseModelLoader", "create_model", then_warm)
hook(f"{VLLM}.default_loader", "DefaultModelLoader", "load_weights", timed)
hook(f"{VLLM}.utils", "", "process_weights_after_loading", timed)
hook(SGLANG, "DefaultModelLoader", "construct_model", then_warm)
hook(SGLANG, "DefaultModelLoader", "load_weights", timed)
