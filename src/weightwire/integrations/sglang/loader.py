"""The model loader. To the rest of SGLang it is the default one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sglang.srt.model_loader.loader import DefaultModelLoader, get_model_loader
from torch import nn

from weightwire.integrations.engine.options import Options
from weightwire.integrations.hooks import wrap
from weightwire.integrations.sglang import SGLANG

_UPDATER = "managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_HOOKS = [
    f"sglang.srt.{name}"
    for name in (
        "distributed.communication_op:control_request_all_gather_object",
        "managers.scheduler:Scheduler.continue_generation",
        "managers.scheduler:Scheduler.record_weight_version_change",
        "managers.scheduler:Scheduler.run_event_loop",
        "managers.scheduler:Scheduler.wait_for_launched_forward",
        f"{_UPDATER}.begin_weight_update",
        f"{_UPDATER}.check_weights",
        f"{_UPDATER}.plugin_weight_update",
        f"{_UPDATER}.release_memory_occupation",
        f"{_UPDATER}.resume_memory_occupation",
        f"{_UPDATER}.update_weights_from_disk",
        f"{_UPDATER}.update_weights_from_ipc",
        "model_loader.loader:DefaultModelLoader.load_weights_only",
        "model_loader.loader:DefaultModelLoader.postprocess_weights",
        "model_loader.loader:post_load_weights",
        "runtime_context:get_parallel",
    )
]


class Loader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        self.options = Options.parse(load_config.model_loader_extra_config)
        super().__init__(load_config)

    def load_model(self, *, model_config: Any, device_config: Any) -> nn.Module:
        model: nn.Module
        if model_config.is_draft_model:
            stock = get_model_loader(self.load_config, model_config)
            model = stock.load_model(model_config=model_config, device_config=device_config)
            return model
        SGLANG.require(_HOOKS)
        from weightwire.integrations.sglang.scheduler import load_target

        return load_target(self, model_config, device_config)


def _as_default(init: Callable[[Any, Any], None], loader: Any, load_config: Any) -> None:
    """For LoRA adapters and more, SGLang makes a default loader with the server's own config."""
    if load_config.load_format is Loader:
        load_config = replace(load_config, load_format="auto", model_loader_extra_config={})
    init(loader, load_config)


wrap(DefaultModelLoader, "__init__", _as_default)
