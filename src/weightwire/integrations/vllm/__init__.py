"""`--load-format weightwire`, and the weight transfer backend of that name, for vLLM.

vLLM calls `register` in each of its processes, with or without the flag, so that imports nothing.
"""

import importlib.util
import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from weightwire.integrations.hooks import Host, after_import, wrap

log = logging.getLogger(__name__)

FORMAT = "weightwire"
STOCK = "modelexpress"  # Both the format and the package.
VLLM = Host("vllm", "0.35.0", "leave out --load-format weightwire")


def register() -> None:
    for module, hook in (
        ("vllm.engine.arg_utils", _hook_arguments),
        ("vllm.model_executor.model_loader", _register_loader),
        ("vllm.distributed.weight_transfer.factory", _register_backend),
        ("vllm.v1.engine.core", _hook_core),
    ):
        after_import(module, partial(_carefully, module, hook))


def _carefully(module: str, hook: Callable[[Any], None]) -> None:
    """This runs inside vLLM's own imports, which must succeed for those who do not use us."""
    try:
        hook(sys.modules[module])
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        is_wanted = any(FORMAT in word or _stands_in_for(word) for word in sys.argv[1:])
        message = VLLM.moved(f"its hooks have moved ({error})")
        log.log(logging.ERROR if is_wanted else logging.DEBUG, "%s", message)


def _hook_arguments(module: Any) -> None:
    # `LLM(...)` loads plug-ins only once it is inside the first of these.
    for name in ("__post_init__", "create_engine_config"):
        wrap(module.EngineArgs, name, _with_files)


def _with_files(original: Callable[..., Any], arguments: Any, *args: Any, **kwargs: Any) -> Any:
    asked = str(getattr(arguments, "load_format", "")).lower()
    if asked == FORMAT or _stands_in_for(asked):
        arguments.load_format = FORMAT  # Every later process then sees only this name.
        importlib.import_module("weightwire.integrations.vllm.front").prepare_front(arguments)
    return original(arguments, *args, **kwargs)


def _stands_in_for(word: str) -> bool:
    """vLLM has that format built in, as a wrapper that fails without the stock package."""
    if word.removeprefix("--load-format=") != STOCK or sys.modules.get(STOCK):
        return False
    spec = importlib.util.find_spec(STOCK)
    return spec is None or spec.origin is None  # A mere folder of that name, such as a clone.


def _hook_core(module: Any) -> None:
    # A process that was spawned loads plug-ins only once it is inside `__init__`, which calls this.
    wrap(module.EngineCore, "_initialize_kv_caches", _with_guards)


def _with_guards(original: Callable[..., Any], core: Any, *args: Any, **kwargs: Any) -> Any:
    if core.vllm_config.load_config.load_format == FORMAT:
        importlib.import_module("weightwire.integrations.vllm.core").prepare_core(core)
    return original(core, *args, **kwargs)


def _register_loader(module: Any) -> None:
    loader = importlib.import_module("weightwire.integrations.vllm.loader").Loader
    logger = logging.getLogger(module.__name__)
    logger.disabled, was_disabled = True, logger.disabled  # It would add a line to every start.
    try:
        module.register_model_loader(FORMAT)(loader)
    finally:
        logger.disabled = was_disabled


def _register_backend(module: Any) -> None:
    backend = "weightwire.integrations.vllm.transfer"
    module.WeightTransferEngineFactory.register_engine(FORMAT, backend, "TransferEngine")
