"""`--load-format weightwire`, and the plug-in weight update of that name, for SGLang.

SGLang calls `register` in each of its processes, with or without the flag, so that imports little.
"""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

from weightwire.integrations.hooks import Host, after_import, wrap

log = logging.getLogger(__name__)

FORMAT = "weightwire"
SGLANG = Host("sglang", "1.0.1", "leave out --load-format weightwire")
_LOAD_CONFIG = "sglang.srt.configs.load_config"
_CONTROL = "sglang.srt.managers.tokenizer_control_mixin"


def register() -> None:
    _carefully(_hook_arguments)
    after_import(_LOAD_CONFIG, lambda: _carefully(_hook_load_config))
    after_import(_CONTROL, lambda: _carefully(_hook_route))  # Tokenizer workers see no arguments.


def _carefully(hook: Callable[[], None]) -> None:
    try:
        hook()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        is_wanted = any(FORMAT in word for word in sys.argv[1:])
        message = SGLANG.moved(f"its hooks have moved ({error})")
        log.log(logging.ERROR if is_wanted else logging.DEBUG, "%s", message)


def _hook_arguments() -> None:
    from sglang.srt.arg_groups.choices import add_load_format_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook("handle_model_source_paths")(_with_files)
    add_load_format_choices([FORMAT])


def _with_files(server_args: Any, previous: Callable[[Any], None]) -> None:
    if server_args.load_format == FORMAT:
        importlib.import_module("weightwire.integrations.sglang.front").prepare_front(server_args)
    previous(server_args)


def _hook_route() -> None:
    wrap(sys.modules[_CONTROL].TokenizerControlMixin, "plugin_weight_update", _route)


async def _route(original: Callable[..., Any], manager: Any, request: Any, *more: Any) -> Any:
    if request.handler != FORMAT:
        return await original(manager, request, *more)
    return await importlib.import_module("weightwire.integrations.sglang.front").ask(
        manager, request
    )


def _hook_load_config() -> None:
    wrap(sys.modules[_LOAD_CONFIG].LoadConfig, "_verify_load_format", _as_class)


def _as_class(verify: Callable[[Any], None], config: Any) -> None:
    """SGLang's formats are a closed list, but it also takes a loader's class in place of one."""
    if config.load_format == FORMAT:
        SGLANG.require(["sglang.srt.model_loader.loader:DefaultModelLoader.construct_model"])
        config.load_format = importlib.import_module("weightwire.integrations.sglang.loader").Loader
    verify(config)
