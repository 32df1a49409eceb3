"""An engine of our own, around the layers of `quirks`."""

import threading
from contextlib import nullcontext
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from weightwire.integrations.engine.base import Engine


class Model(nn.Module):
    def __init__(self, kinds, rank=0, size=1):
        super().__init__()
        self.layers = nn.ModuleList(kind(rank, size) for kind in kinds)
        self._home = torch.get_default_device()

    def load_weights(self, weights):
        for name, tensor in weights:
            _, number, own = name.split(".", 2)
            self.layers[int(number)].load(own, tensor)
        for layer in self.layers:
            layer.after_loading()

    def process(self):
        for layer in self.layers:
            if hasattr(layer, "quant_method"):
                layer.quant_method.process_weights_after_loading(layer)
        for layer in self.layers:
            layer.after_processing()

    def used(self):
        """All that a forward pass would read."""
        return {
            f"{number}.{name}": value
            for number, layer in enumerate(self.layers)
            for name, value in layer.used().items()
        }

    def materialize(self):
        for layer in self.layers:
            for name, parameter in layer._parameters.items():
                if parameter.is_meta:
                    layer._parameters[name] = nn.Parameter(
                        torch.zeros_like(parameter, device=self._home), requires_grad=False
                    )


class Group:
    """Ranks that are threads."""

    def __init__(self, size):
        self.size, self._barrier, self._values = size, threading.Barrier(size), [None] * size

    def gather(self, rank, value):
        self._values[rank] = value
        self._barrier.wait(20)
        values = list(self._values)
        self._barrier.wait(20)
        return values


class ToyEngine(Engine):
    name, foreign = "toy", ()

    def __init__(self, kinds, folder=None, rank=0, group=None):
        self._folder, self._rank, self._group = folder, rank, group or Group(1)
        self.model, self.device = Model(kinds, rank, self._group.size), torch.empty(0).device
        self.place = f"tp{rank}of{self._group.size}"
        self.fault = None
        """Called in the middle of the next post-processing."""

    def identity(self):
        return {"layers": [type(layer).__name__ for layer in self.model.layers]}

    def scope(self):
        return nullcontext() if self.device.type == "cpu" else self.device

    def load_weights(self, weights):
        return self.model.load_weights(weights)

    def load_stock(self):
        self.model.materialize()
        self.load_weights(sorted(load_file(Path(self._folder, "model.safetensors")).items()))

    def prepare_blank(self):
        for layer in self.model.layers:
            layer.after_blank()

    def process(self):
        fault, self.fault = self.fault, None
        if fault:
            first = self.model.layers[0]
            first.quant_method.process_weights_after_loading(first)
            fault()
        self.model.process()

    def gather(self, value, *, across_stages):
        return self._group.gather(self._rank, value)

    def why_not_loadable(self):
        return ""

    def why_not_updatable(self):
        return ""


def weights_for(kinds, seed):
    generator = torch.Generator().manual_seed(seed)

    def random(*shape):
        return torch.randn(shape, generator=generator, device="cpu")

    return {
        f"layers.{number}.{name}": tensor.clone()
        for number, kind in enumerate(kinds)
        for name, tensor in kind.checkpoint(random).items()
    }


def plainly_loaded(kinds, weights, rank=0, size=1):
    """The oracle, in which weightwire has no part."""
    model = Model(kinds, rank, size)
    model.materialize()
    model.load_weights((name, weights[name].clone()) for name in sorted(weights))
    model.process()
    return model


def facts(model):
    def fact(value):
        if not isinstance(value, torch.Tensor):
            return value
        return (
            value.dtype,
            value.shape,
            value.flatten().contiguous().view(torch.uint8).numpy(force=True).tobytes(),
        )

    return {
        name: fact(value.clone() if torch.is_tensor(value) else value)
        for name, value in model.used().items()
    }


def unlike(model, other):
    ours, theirs = facts(model), facts(other)
    return sorted(name for name in ours | theirs if ours.get(name) != theirs.get(name))


def addresses(model):
    used = model.used().items()
    return {name: (t.data_ptr(), t.stride()) for name, t in used if isinstance(t, torch.Tensor)}
