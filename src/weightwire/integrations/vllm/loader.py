"""The model loader. Every process of vLLM's that loads models imports this, so it is light."""

from dataclasses import replace
from typing import Any

from torch import nn
from vllm.model_executor.model_loader.base_loader import BaseModelLoader, bind_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from weightwire.integrations.vllm import VLLM

_HOOKS = [
    f"vllm.{name}"
    for name in (
        "config:set_current_vllm_config",
        "distributed:get_tp_group",
        "model_executor.model_loader.base_loader:BaseModelLoader.create_model",
        "model_executor.model_loader.base_loader:BaseModelLoader.reload_model",
        "model_executor.model_loader.default_loader:DefaultModelLoader.track_weights_loading",
        "model_executor.model_loader.reload.direct:track_loaded_params",
        "model_executor.model_loader.reload.layerwise:LAYERWISE_INFO",
        "model_executor.model_loader.reload.layerwise:_get_original_loader",
        "model_executor.model_loader.reload.types:WeightReloadValidator",
        "model_executor.model_loader.utils:process_weights_after_loading",
        "model_executor.model_loader.weight_tying:maybe_retie_word_embeddings",
        "v1.worker.worker_base:WorkerWrapperBase.shutdown",
    )
]


class Loader(BaseModelLoader):  # type: ignore[misc]
    """All but the loading of the target model is left to the default loader."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        stock = replace(load_config, load_format="auto", model_loader_extra_config={})
        self.stock = DefaultModelLoader(stock)

    def download_model(self, model_config: Any) -> None:
        self.stock.download_model(model_config)

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        self.stock.load_weights(model, model_config)

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Any:
        return self.stock.get_all_weights(model_config, model)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        model: nn.Module
        if _is_draft(vllm_config, model_config):
            model = self.stock.load_model(vllm_config, model_config, prefix)
            return model
        VLLM.require(_HOOKS)
        from weightwire.integrations.vllm.worker import load_target

        bind_model_loader(model := load_target(self, vllm_config, model_config, prefix), self)
        return model

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **how: Any) -> None:
        from weightwire.integrations.vllm.worker import reload_target

        if not reload_target(model_config):
            super().reload_model(vllm_config, model_config, model, **how)


def _is_draft(vllm_config: Any, model_config: Any) -> bool:
    speculation = vllm_config.speculative_config
    if speculation is not None and model_config is not speculation.target_model_config:
        return model_config is speculation.draft_model_config or model_config.runner_type == "draft"
    return model_config is not vllm_config.model_config
