"""In vLLM's engine core, which alone knows whether requests run."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from weightwire.errors import InvalidInput
from weightwire.integrations.fleet.messages import PROTOCOL, Answer, report_of
from weightwire.integrations.hooks import wrap
from weightwire.integrations.vllm import FORMAT, VLLM

_USED = ("collective_rpc", "is_scheduler_paused", "resume_scheduler", "set_weight_version")


def prepare_core(core: Any) -> None:
    from vllm.v1.engine.core import EngineCore

    VLLM.require(f"vllm.v1.engine.core:EngineCore.{name}" for name in _USED)
    if version := core.vllm_config.load_config.model_loader_extra_config.get("version"):
        core.set_weight_version(version)  # It labels its answers, and has no flag for that.
    wrap(EngineCore, "resume_scheduler", _unless_torn)  # Waking calls this too.
    wrap(EngineCore, "collective_rpc", _only_while_paused)


def request_for(step: str) -> tuple[str]:
    return (json.dumps({"protocol": PROTOCOL, "step": step}),)


def require_untorn(answers: Sequence[Answer]) -> None:
    if (report := report_of("", answers, is_paused=True)).state == "torn":
        raise InvalidInput(f"It stays paused, as {report.error or 'its replicas differ'}")


def _unless_torn(resume: Callable[[Any], None], core: Any) -> None:
    if core.vllm_config.load_config.load_format == FORMAT:
        require_untorn(core.collective_rpc(FORMAT, args=request_for("resume")))
    resume(core)


def _only_while_paused(
    original: Callable[..., Any], core: Any, method: object, *args: Any, **kwargs: Any
) -> Any:
    if method in ("start_weight_update", "update_weights") and not core.is_scheduler_paused():
        transfer = core.vllm_config.weight_transfer_config
        if transfer is not None and transfer.backend == FORMAT:
            raise InvalidInput("The old weights' KV cache would stay in use: first call /pause")
    return original(core, method, *args, **kwargs)
