"""In vLLM's front process, once the flag has been seen: the model's files, and the HTTP routes."""

import logging
import os
from collections.abc import Callable
from typing import Any

from vllm import envs

from weightwire.integrations.engine.files import prepare
from weightwire.integrations.engine.options import Options
from weightwire.integrations.hooks import after_import, wrap
from weightwire.integrations.vllm import FORMAT, VLLM
from weightwire.integrations.vllm.core import request_for, require_untorn
from weightwire.telemetry.logs import is_json

_CLIENT = "vllm.v1.engine.core_client"
_ASYNC_LLM = "vllm.v1.engine.async_llm"


def prepare_front(arguments: Any) -> None:
    log_through_vllm()
    VLLM.require(
        [
            "vllm.model_executor.model_loader:register_model_loader",
            f"{_CLIENT}:AsyncMPClient.call_utility_all_async",
            f"{_ASYNC_LLM}:AsyncLLM.resume_generation",
        ]
    )
    after_import(_CLIENT, _hook_routes)
    # Unless this is set, even to its default, vLLM kills its ranks before they can withdraw.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "5")
    options = Options.parse(arguments.model_loader_extra_config)
    if envs.VLLM_USE_MODELSCOPE:
        return
    model, with_code = arguments.model, bool(arguments.trust_remote_code)
    options, folder = prepare(model, arguments.revision, options, with_code=with_code)
    arguments.model_loader_extra_config = options.as_extra()
    if folder:
        arguments.model, arguments.served_model_name = (
            folder,
            arguments.served_model_name or [model],
        )
        arguments.tokenizer = folder if arguments.tokenizer == model else arguments.tokenizer


def log_through_vllm() -> None:
    ours, theirs = logging.getLogger("weightwire"), logging.getLogger("vllm")
    ours.parent = theirs
    if not (theirs.isEnabledFor(logging.DEBUG) or is_json()):
        logging.getLogger("weightwire.operations").setLevel(logging.WARNING)
    ours.setLevel(ours.level)  # It clears the levels that loggers have cached.


def _hook_routes() -> None:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.core_client import AsyncMPClient

    wrap(AsyncMPClient, "collective_rpc_async", _from_every_replica)
    wrap(AsyncLLM, "resume_generation", _unless_torn)


async def _from_every_replica(
    original: Callable[..., Any], client: Any, method: object, *args: Any, **kwargs: Any
) -> Any:
    """With data parallelism vLLM asks every replica, but tells only what the first said."""
    if method != FORMAT or kwargs:
        return await original(client, method, *args, **kwargs)
    replicas = await client.call_utility_all_async("collective_rpc", method, *args)
    return [answer for ranks in replicas for answer in ranks]


async def _unless_torn(original: Callable[..., Any], engine: Any) -> None:
    """Each replica's core guards itself, but cannot know that another has a different version."""
    config = engine.vllm_config
    if config.load_config.load_format == FORMAT and config.parallel_config.data_parallel_size > 1:
        require_untorn(await engine.collective_rpc(FORMAT, args=request_for("status")))
    await original(engine)
