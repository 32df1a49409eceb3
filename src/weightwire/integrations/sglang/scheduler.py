"""In an SGLang scheduler: the rank, and the requests to the scheduler that it must know of."""

import json
import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS as WEIGHTS
from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from sglang.srt.runtime_context import get_exec, get_model, get_server_args
from torch import nn

from weightwire.errors import InvalidInput
from weightwire.integrations.compile_caches.keys import sglang_key
from weightwire.integrations.engine.control import Control
from weightwire.integrations.engine.rank import Rank
from weightwire.integrations.hooks import wrap
from weightwire.integrations.sglang import FORMAT
from weightwire.integrations.sglang.engine import SglangEngine
from weightwire.telemetry.logs import is_json

log = logging.getLogger(__name__)

_Call = Callable[..., Any]


def load_target(loader: Any, model_config: Any, device_config: Any) -> nn.Module:
    if not (logging.getLogger().isEnabledFor(logging.DEBUG) or is_json()):
        logging.getLogger("weightwire.operations").setLevel(logging.WARNING)
    stock = type(get_model_loader(loader.load_config, model_config))
    is_modelopt = stock.__name__ == "ModelOptModelLoader" and model_config._is_already_quantized()
    if stock is not DefaultModelLoader and not is_modelopt:  # That one only calls the default.
        raise InvalidInput(f"This model needs {stock.__name__}: leave out --load-format {FORMAT}")
    options = loader.options
    if not options.checkpoint:
        options = options._replace(checkpoint=model_config.model_path)
    engine = SglangEngine(loader, model_config, device_config)
    (rank := Rank(engine, options, sglang_key(get_server_args()))).start()
    _Hooks(engine, rank).install()
    return engine.model


class _Hooks:
    def __init__(self, engine: SglangEngine, rank: Rank) -> None:
        self._engine, self._rank, self._control = engine, rank, Control(rank)

    def install(self) -> None:
        """The scheduler is still being made, and has not yet bound its handlers."""
        manager = SchedulerWeightUpdaterManager
        wrap(Scheduler, "run_event_loop", self._run)
        wrap(Scheduler, "continue_generation", self._unless_torn)
        wrap(manager, "plugin_weight_update", self._answer)
        wrap(manager, "release_memory_occupation", self._sleep)
        wrap(manager, "resume_memory_occupation", self._wake)
        wrap(manager, "check_weights", self._check)
        for name in ("begin_weight_update", "update_weights_from_disk", "update_weights_from_ipc"):
            wrap(manager, name, self._overwrite)

    def _run(self, run: _Call, scheduler: Any) -> None:
        self._engine.runner = scheduler.tp_worker.model_runner
        self._rank.ready(with_code=get_model().trust_remote_code)
        try:
            run(scheduler)
        finally:
            self._rank.close()

    def _unless_torn(self, resume: _Call, scheduler: Any, request: Any) -> Any:
        if not self._rank.is_torn:
            self._rank.turn.has_paused = False
            return resume(scheduler, request)
        log.error("weightwire: staying paused, as %s", self._rank.problem)
        return None

    def _answer(self, original: _Call, manager: Any, request: Any) -> Any:
        if request.handler != FORMAT:
            return original(manager, request)
        scheduler, payload = manager.scheduler, request.payload
        writes = payload.get("step") == "apply" and payload.get("lora") is None
        if writes and (manager._session is not None or request.selector == "draft"):
            message = "weightwire updates only the target model, and outside begin_weight_update"
            return PluginWeightUpdateReqOutput(success=False, message=message)
        if writes or payload.get("step") != "status":  # A trace changes the modules for a moment.
            scheduler.wait_for_launched_forward()
        answer = self._control.answer(payload)
        if writes and "error" not in answer:
            scheduler.record_weight_version_change(new_version=payload["version"])
            if not self._rank.is_asleep and not manager.flush_cache(empty_cache=False):
                answer["error"] = "Requests still use the old KV cache: pause in retract mode first"
        if self._rank.is_torn:
            scheduler.pause_state.pause()
        answer["paused"] = scheduler.pause_state.paused
        adapters = getattr(getattr(self._engine.runner, "lora_manager", None), "lora_refs", {})
        answer["adapter_paths"] = {each.lora_name: each.lora_path for each in adapters.values()}
        answers = self._engine.gather(answer, across_stages=True)
        return PluginWeightUpdateReqOutput(success=True, message=json.dumps(answers))

    def _sleep(self, release: _Call, manager: Any, request: Any) -> Any:
        if (request.tags and WEIGHTS not in request.tags) or WEIGHTS in manager.offload_tags:
            return release(manager, request)
        self._rank.withdraw()
        reply = release(manager, request)
        if WEIGHTS in manager.offload_tags:
            is_kept = get_exec().features.enable_weights_cpu_backup
            self._rank.sleep(discards=manager.memory_saver_adapter.enabled and not is_kept)
        else:
            self._rank.offer()
        return reply

    def _wake(self, resume: _Call, manager: Any, request: Any) -> Any:
        reply = resume(manager, request)
        if WEIGHTS not in manager.offload_tags and self._rank.wake():
            manager.flush_cache(empty_cache=False)
        if self._rank.is_torn:
            manager.scheduler.pause_state.pause()
        return reply

    def _check(self, check: _Call, manager: Any, request: Any) -> Any:
        if request.action == "reset_tensors" and request.selector != "draft":
            self._rank.give_up()
        return check(manager, request)

    def _overwrite(self, write: _Call, manager: Any, request: Any) -> Any:
        if getattr(request, "selector", "all") == "draft":
            return write(manager, request)
        self._rank.withdraw()
        if (reply := write(manager, request)).success:
            self._rank.give_up()
        else:  # If it got as far as `load_weights`, the rank has given up by itself.
            self._rank.offer()
        return reply
