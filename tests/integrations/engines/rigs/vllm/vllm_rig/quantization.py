"""`--quantization permuted` and `--quantization onload` in vLLM. Both cover linear layers only."""

import rig_quantization as shared
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.utils import replace_parameter


class PermutedMethod(shared.Permuted, linear.LinearMethodBase):
    parameters = parameter


class OnloadMethod(OnlineLinearBase):
    """The base puts the weight on `meta`, and has each layer processed as soon as it is whole."""

    activation_quant_key = None

    def process_weights_after_loading(self, layer):
        # vLLM calls this again after the whole model, and clears the flag before a reload.
        if getattr(layer, "_already_called_process_weights_after_loading", False):
            return
        weight, scale = shared.to_fp8(layer.weight.data)
        replace_parameter(layer, "weight", weight)
        replace_parameter(layer, "weight_scale", scale)
        layer.processed_weight_dims = (0, 1)
        layer._already_called_process_weights_after_loading = True

    def apply(self, layer, x, bias=None):
        return shared.scaled_product(x, layer.weight, layer.weight_scale, bias)


class LinearConfig(shared.Config, QuantizationConfig):
    def get_quant_method(self, layer, prefix):
        return self.method() if isinstance(layer, linear.LinearBase) else None


class PermutedConfig(LinearConfig):
    name, method = "permuted", PermutedMethod


class OnloadConfig(LinearConfig):
    name, method = "onload", OnloadMethod


def register():
    linear.register_weight_loader_v2_supported_method(PermutedMethod)
    for config in (PermutedConfig, OnloadConfig):
        register_quantization_config(config.name)(config)
