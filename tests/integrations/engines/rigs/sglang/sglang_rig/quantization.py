"""`--quantization permuted` and `--quantization onload` in SGLang, for linear layers only."""

import rig_quantization as shared
import torch
from sglang.srt.layers.quantization import QUANTIZATION_METHODS
from sglang.srt.layers.quantization.base_config import LinearMethodBase, QuantizationConfig
from sglang.srt.server_args import add_quantization_method_choices

from sglang.srt.layers import linear, parameter  # isort: skip (before the registry, it is a cycle)


class PermutedMethod(shared.Permuted, LinearMethodBase):
    parameters = parameter


class OnloadMethod(LinearMethodBase):
    """The whole model is loaded in the activations' dtype, and then each weight is replaced."""

    def create_weights(self, layer, input_size_per_partition, output_partition_sizes, **more):
        shape = (sum(output_partition_sizes), input_size_per_partition)
        layer.weight = parameter.ModelWeightParameter(
            data=torch.empty(shape, dtype=more["params_dtype"]),
            input_dim=1,
            output_dim=0,
            weight_loader=more["weight_loader"],
        )

    def process_weights_after_loading(self, layer):
        layer.weight, layer.weight_scale = map(shared.frozen, shared.to_fp8(layer.weight.data))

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
    for config in (PermutedConfig, OnloadConfig):
        QUANTIZATION_METHODS[config.name] = config
        add_quantization_method_choices([config.name])
        linear.WEIGHT_LOADER_V2_SUPPORTED.append(config.method.__name__)
