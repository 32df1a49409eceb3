"""Without Triton vLLM refuses to speculate, but its speculator can still load a draft model."""

import copy
import gc
from types import SimpleNamespace
from unittest import mock

from vllm.config import SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from vllm_rig.worker import CPUWorker

_loaded = []


def load(folder):
    """In a worker that runs, with that worker's own configuration."""
    gc.unfreeze()
    (worker,) = (each for each in gc.get_objects() if type(each) is CPUWorker)
    config = copy.copy(worker.vllm_config)
    config.speculative_config = speculation = SpeculativeConfig(
        method="draft_model",
        model=folder,
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    speculator = SimpleNamespace(
        vllm_config=config,
        speculative_config=speculation,
        draft_model_config=speculation.draft_model_config,
    )
    with mock.patch.object(VllmConfig, "_validate_model_runner"), set_current_vllm_config(config):
        _loaded.append(
            StandaloneARSpeculator.load_draft_model(speculator, worker.get_model(), set())
        )
