"""One SGLang rank's model, as the shared code needs it."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import sglang
from sglang.srt.distributed.communication_op import control_request_all_gather_object
from sglang.srt.environ import envs
from sglang.srt.hf_transformers.mistral_utils import is_mistral_native_checkpoint
from sglang.srt.model_loader.loader import post_load_weights
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_model, get_parallel
from torch import Tensor

from weightwire.integrations.engine.base import Engine, config_facts, gather_in, this_device

_T = TypeVar("_T")


class SglangEngine(Engine):
    name = "sglang"
    foreign = tuple(
        f"sglang.srt.{name}"
        for name in ("configs", "distributed", "runtime_context", "server_args", "arg_groups")
    )
    bookkeeping = frozenset(["_weights_invalid_error", "use_padded_loading"])

    def __init__(self, loader: Any, model_config: Any, device_config: Any) -> None:
        self._loader, self._model_config = loader, model_config
        self.runner: Any = None
        """Once the model runs."""
        self.device, ranks = this_device(device_config.device), get_parallel()
        places = {
            "tp": (ranks.tp_rank, ranks.tp_size),
            "pp": (ranks.pp_rank, ranks.pp_size),
            "ep": (ranks.moe_ep_rank, ranks.moe_ep_size),
        }
        self.place = "-".join(f"{kind}{at}of{size}" for kind, (at, size) in places.items())
        self.model = loader.construct_model(model_config=model_config, device_config=device_config)

    def identity(self) -> Mapping[str, Any]:
        model, ranks = self._model_config, get_parallel()
        moe = {k: v for k, v in vars(get_exec().moe).items() if "backend" in k or "expert" in k}
        return {
            "version": sglang.__version__,
            "model": [model.dtype, model.quantization],
            "config": config_facts(model.hf_config),
            "kv_cache": get_model().kv_cache_dtype,
            "attention": [ranks.attn_tp_rank, ranks.attn_tp_size],
            "experts": {k: v for k, v in moe.items() if isinstance(v, str | int | None)},
        }

    @contextmanager
    def scope(self) -> Iterator[None]:
        running = (
            nullcontext() if self.runner is None else self.runner.weight_updater.weight_scope()
        )
        with running, set_default_torch_dtype(self._model_config.dtype):
            yield

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> object:
        return self._loader.load_weights_only(self.model, weights, self.device)

    def load_stock(self) -> None:
        config, options = copy.copy(self._model_config), self._loader.options
        if options.checkpoint and "://" not in options.checkpoint.removeprefix("hf://"):
            config.model_path = options.checkpoint.removeprefix("hf://")
            config.revision = options.revision or config.revision
        with self.scope():
            self.load_weights(self._loader._get_all_weights(config, self.model))

    def prepare_blank(self) -> None:
        post_load_weights(self.model)

    def process(self) -> None:
        self._loader.postprocess_weights(self.model, self.device)
        self.model.eval()

    def gather(self, value: _T, *, across_stages: bool) -> list[_T]:
        """Updates are refused with several stages."""
        if self.runner is None:
            return gather_in(get_parallel().tp_group.cpu_group, value)
        return list(control_request_all_gather_object(value))

    def why_not_loadable(self) -> str:
        model, offload, moe = self._model_config, get_exec().offload, get_exec().moe
        reasons = {
            "the model comes from ModelScope": envs.SGLANG_USE_MODELSCOPE.get(),
            "the model has weights outside its checkpoint": (
                getattr(self.model, "secondary_weights", None)
                or getattr(self.model, "allow_patterns_overrides", None)
            ),
            "weights are offloaded to the CPU": (
                offload.cpu_offload_gb > 0 or offload.offload_group_size > 0
            ),
            "elastic expert parallelism is on": moe.elastic_ep_backend,
            "the checkpoint is in Mistral's own format": is_mistral_native_checkpoint(
                model.model_path, model.revision
            ),
        }
        return next((reason for reason, holds in reasons.items() if holds), "")

    def why_not_offered(self) -> str:
        return "--enable-eplb moves its experts" if get_exec().moe.enable_eplb else ""

    def why_not_updatable(self) -> str:
        if get_parallel().pp_size > 1:
            return "with --pp-size above 1, only the first stage would say how it went"
        return (
            self.why_not_offered() or self.runner.weight_updater.load_rejection("an update") or ""
        )
