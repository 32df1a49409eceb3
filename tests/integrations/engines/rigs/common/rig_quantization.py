"""What the two engines' test-only quantization methods share.

They do what real kernels' post-processing does, and a loader that copies only the parameters, or
writes a checkpoint straight into them, gets wrong tokens from them.
"""

import torch

FP8 = torch.float8_e4m3fn


class Config:
    """The answers to both engines' abstract `QuantizationConfig`. Subclasses set `name`."""

    def get_name(self):
        return self.name

    def get_supported_act_dtypes(self):
        return [torch.float32, torch.bfloat16]

    def get_scaled_act_names(self):
        return []

    @classmethod
    def get_min_capability(cls):
        return 0

    @staticmethod
    def get_config_filenames():
        return []

    @classmethod
    def from_config(cls, config):
        return cls()


class Permuted:
    """int8 weights with a scale for each row, repacked in a way that depends on their values.

    The product stays that of the checkpoint's `weight * weight_scale`, however it is sharded.
    Subclasses set `parameters` to their engine's module of parameter classes.
    """

    layers_until_fault = -1

    def create_weights(self, layer, input_size_per_partition, output_partition_sizes, **more):
        rows = sum(output_partition_sizes)
        shared = {"output_dim": 0, "weight_loader": more["weight_loader"]}
        layer.weight = self.parameters.ModelWeightParameter(
            data=torch.empty(rows, input_size_per_partition, dtype=torch.int8),
            input_dim=1,
            **shared,
        )
        layer.weight_scale = self.parameters.ChannelQuantScaleParameter(
            data=torch.empty(rows, 1, dtype=torch.float32), **shared
        )

    def process_weights_after_loading(self, layer):
        Permuted.layers_until_fault -= 1
        if Permuted.layers_until_fault == -1:
            raise RuntimeError("the test's fault")
        weight = layer.weight.data.int()
        order = weight.abs().sum(0).argsort(stable=True)
        weight = weight[:, order]
        row_signs, column_signs = (torch.where(weight.sum(axis) < 0, -1, 1) for axis in (1, 0))
        packed = (weight * column_signs).t() * row_signs

        layer.column_order = order
        self.scales = {"rows": layer.weight_scale.data.flatten() * row_signs}
        self.signs = ("columns", column_signs.to(torch.int8))
        layer.weight = frozen(packed.to(torch.int8).contiguous())
        del layer.weight_scale

    def apply(self, layer, x, bias=None):
        inputs = x[..., layer.column_order] * self.signs[1]
        return scaled_product(inputs, layer.weight, self.scales["rows"], bias)


def frozen(tensor):
    return torch.nn.Parameter(tensor, requires_grad=False)


def to_fp8(weight):
    """A transposed view, as FP8 kernels take, and one scale for a rank's whole fused weight."""
    weight = weight.float()
    limit = torch.finfo(FP8).max
    scale = weight.abs().max().clamp_min(1e-12).reshape(1) / limit
    return (weight / scale).clamp(-limit, limit).to(FP8).t(), scale


def scaled_product(x, weight, scale, bias):
    product = (x.float() @ weight.float() * scale).to(x.dtype)
    return product if bias is None else product + bias
