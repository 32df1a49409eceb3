"""Layers that load and post-process in the awkward ways that the real engines' do.

`used` names by hand all that a kernel would read, so that no comparison relies on weightwire to
find it.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from torch import nn

FP8 = torch.float8_e4m3fn
LARGE = (160, 128)  # More than the 64 KiB of which a blueprint keeps the first values.
PEER, SHARDS = "a peer's post-processed tensors", "the checkpoint's tensors"
ALL = []


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def unset(*shape, dtype=torch.float32):
    return frozen(torch.full(shape, 77, dtype=dtype))


class Method:
    def process_weights_after_loading(self, layer):
        layer.process()


class Layer(nn.Module):
    streams = ()
    """The names that cannot go straight into place."""
    second = SHARDS
    """What a second replica of the same layout starts from."""
    shapes = (("weight", (8, 6)),)
    reads = ()

    def __init_subclass__(cls, listed=True):
        ALL.extend([cls] if listed else [])

    def __init__(self, rank, size):
        super().__init__()
        self.rank, self.size, self.quant_method = rank, size, Method()
        self.build()

    @classmethod
    def checkpoint(cls, random):
        return {name: random(*shape) for name, shape in cls.shapes}

    def build(self):
        for name, shape in self.shapes:
            setattr(self, name, unset(*shape))

    def load(self, name, tensor):
        getattr(self, name).data.copy_(tensor)

    def used(self):
        return dict(self.named_parameters()) | {name: getattr(self, name) for name in self.reads}

    def share(self, tensor, dim=0):
        return tensor.chunk(self.size, dim)[self.rank]

    def after_loading(self): ...

    def after_blank(self): ...

    def process(self): ...

    def after_processing(self): ...


# Loaders that only slice and copy.


class Plain(Layer):
    pass


class Fused(Layer):
    shapes = (("q", (8, 6)), ("k", (4, 6)), ("v", (4, 6)))

    def build(self):
        self.qkv = unset(16 // self.size, 6, dtype=torch.bfloat16)

    def load(self, name, tensor):
        if name == "qkv":
            for each in zip("qkv", tensor.split([8, 4, 4]), strict=True):
                self.load(*each)
            return
        start = {"q": 0, "k": 8, "v": 12}[name] // self.size
        part = self.share(tensor).to(self.qkv.dtype).to(self.qkv.device)
        self.qkv.data.narrow(0, start, len(part)).copy_(part)


class Interleaved(Layer):
    """GPT-NeoX stores each head's query, key and value together."""

    shapes = (("qkv", (24, 6)),)

    def build(self):
        self.qkv = unset(3, 4 // self.size, 2, 6)

    def load(self, name, tensor):
        self.qkv.data.copy_(self.share(tensor.view(4, 3, 2, 6)).transpose(0, 1))


class TransposedExperts(Layer):
    shapes = (("gate_up", (4, 6, 8)),)

    def build(self):
        self.w13 = unset(4 // self.size, 8, 6)

    def load(self, name, tensor):
        for number, expert in enumerate(self.share(tensor).unbind()):
            self.w13.data[number, :4].copy_(expert[:, ::2].t().contiguous())
            self.w13.data[number, 4:].copy_(expert[:, 1::2].t().contiguous())


class MappedExperts(Layer):
    """The table of this rank's experts is a buffer, which the loader reads."""

    shapes = tuple((f"expert.{number}", (4, 6)) for number in range(4))

    def build(self):
        self.experts = unset(4 // self.size, 4, 6)
        table = [n // self.size if n % self.size == self.rank else -1 for n in range(4)]
        self.register_buffer("table", torch.tensor(table))

    def load(self, name, tensor):
        if (own := self.table[int(name[-1])].item()) >= 0:
            self.experts.data[own].copy_(tensor)


class PaddedVocabulary(Layer):
    shapes = (("weight", (150, 128)),)

    def build(self):
        self.weight = unset(*LARGE)

    def load(self, name, tensor):
        self.weight[: len(tensor)].data.copy_(tensor)
        self.weight[len(tensor) :].data.fill_(0)


class Tied(Layer):
    def build(self):
        self.weight = self.head = unset(8, 6)

    @classmethod
    def checkpoint(cls, random):
        return dict.fromkeys(("weight", "head"), random(8, 6))

    reads = ("head",)


class ViewMadeAtBuild(Layer):
    reads = ("flat",)

    def build(self):
        super().build()
        self.flat = self.weight.data.view(-1)


class CachesItsParameters(Layer):
    def load(self, name, tensor):
        if not hasattr(self, "cache"):
            self.cache = dict(self.named_parameters())
        self.cache[name].data.copy_(tensor)


class InInferenceMode(Layer):
    """There `to`, `contiguous` and `reshape` call themselves views, also when they copy."""

    shapes = (("a", (8, 6)), ("b", (8, 6)), ("c", (8, 6)))
    streams, second = ("c",), PEER

    def build(self):
        self.a, self.b, self.c = unset(4, 6, dtype=torch.bfloat16), unset(8, 3), unset(48)

    @torch.inference_mode()
    def load(self, name, tensor):
        change = {
            "a": lambda: tensor[4:].to(torch.bfloat16),
            "b": lambda: tensor[:, 3:].contiguous(),
            "c": lambda: tensor.t().reshape(-1),
        }
        super().load(name, change[name]())


# Loaders that compute.


class Computing(Layer, listed=False):
    streams, second = ("weight",), PEER


class Composed(Computing):
    """Mamba's `A`."""

    def load(self, name, tensor):
        super().load(name, tensor)
        self.weight.data.copy_(-torch.exp(self.weight.float()))


class DerivedNorm(Computing):
    """Gemma's, in SGLang."""

    reads = ("plus_one",)

    def build(self):
        super().build()
        self.register_buffer("plus_one", torch.ones(8, 6), persistent=False)

    def load(self, name, tensor):
        super().load(name, tensor)
        torch.add(self.weight.data, 1, out=self.plus_one)


class DerivedInAThread(DerivedNorm):
    """SGLang's DeepSeek hands tensors that are on the CPU to a pool."""

    def load(self, name, tensor):
        if tensor.device.type != "cpu":
            return super().load(name, tensor)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(super().load, name, tensor).result()


class DerivedUnlessOnMeta(DerivedNorm):
    """Kimi's convolutions, in vLLM."""

    def load(self, name, tensor):
        Layer.load(self, name, tensor)
        if not (self.weight.is_meta or tensor.is_meta) and self.weight.device.type == "cpu":
            self.plus_one.copy_(tensor)


class ClearsWhatItDerives(DerivedNorm):
    def load(self, name, tensor):
        Layer.load(self, name, tensor)
        self.plus_one.fill_(1).add_(tensor)


class AlwaysInThreads(Computing):
    def load(self, name, tensor):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(super().load, name, tensor).result()


class Latent(Layer):
    """DeepSeek concatenates two projections, and splits a third once all are loaded."""

    shapes = (("q_a", (4, 6)), ("kv_a", (2, 6)), ("kv_b", (8, 6)), ("o", (8, 6)))
    streams, second, reads = ("q_a", "kv_a", "kv_b"), PEER, ("w_kc", "w_vc")

    def build(self):
        self.a, self.kv_b, self.o = unset(6, 6), unset(8, 6), unset(8, 6)
        self.waiting, self.w_kc, self.w_vc = {}, None, None

    def load(self, name, tensor):
        if not name.endswith("_a"):
            return super().load(name, tensor)
        self.waiting[name] = tensor
        if len(self.waiting) == 2:
            self.a.data.copy_(torch.cat([self.waiting.pop("q_a"), self.waiting.pop("kv_a")]))

    def after_loading(self):
        keys, values = self.kv_b.unflatten(0, (2, 4)).split(2, dim=1)
        self.w_kc, self.w_vc = keys.transpose(1, 2).contiguous(), values.contiguous()

    after_blank = after_loading


class KeepsAViewOfItsParameter(Computing):
    reads = ("rows",)

    def after_loading(self):
        self.rows = self.weight.data[2:]

    after_blank = after_loading


class KeepsWhatItIsGiven(Computing):
    """GGUF's shards wait on the parameter."""

    def load(self, name, tensor):
        self.weight.waiting = lambda: tensor

    def process(self):
        if waiting := vars(self.weight).pop("waiting", None):
            self.weight.data.copy_(waiting())


class ReplacesItsParameter(Computing):
    def load(self, name, tensor):
        self.weight = frozen(tensor.clone())


class GivesItsParameterOtherMemory(Computing):
    def load(self, name, tensor):
        self.weight.data = tensor.clone()


class ComparesAddresses(Layer):
    shapes = (("weight", (8, 6)), ("head", (8, 6)))
    streams, second = ("weight", "head"), PEER

    def load(self, name, tensor):
        if name == "weight" or self.head.data_ptr() != self.weight.data_ptr():
            super().load(name, tensor)


class Accumulates(Computing):
    shapes = (("weight", LARGE),)

    def build(self):
        self.weight = frozen(torch.zeros(LARGE))

    def load(self, name, tensor):
        self.weight.data.add_(torch.empty(LARGE).copy_(tensor))


class ZeroesFirst(Layer):
    """Its loader must run again for the scale, after the weight may have landed."""

    shapes = (("weight", (6, 6)), ("scale", ()))
    streams, second = ("weight", "scale"), PEER

    def build(self):
        self.weight, self.scale = unset(8, 6), unset()

    def load(self, name, tensor):
        if name == "scale":
            self.scale.data.fill_(tensor.item())
        else:
            self.weight.data.zero_()[:6].copy_(tensor)


class LoadsOnlySomeValues(Layer):
    shapes = (("weight", (8, 6)), ("scale", ()), ("steps", ()))
    streams, second = ("scale", "steps"), PEER

    @classmethod
    def checkpoint(cls, random):
        return super().checkpoint(random) | {"steps": (random() * 1000).long()}

    def load(self, name, tensor):
        if name == "steps":
            self.steps.data.fill_(tensor.item())
        elif name == "weight" or tensor != 1:
            super().load(name, tensor)


class PlacedByANumber(Layer):
    shapes = (("at", ()), ("weight", (6,)))
    streams, second = ("at", "weight"), PEER

    @classmethod
    def checkpoint(cls, random):
        return {"at": (random() * 1000).long() % 6 + 2, "weight": random(6)}

    def build(self):
        self.weight = unset(8, 6)

    def load(self, name, tensor):
        if name == "at":
            self.at = int(tensor)
        else:
            self.weight.data[self.at].copy_(tensor)


class NotesAFloat(Layer):
    shapes = (("weight", (8, 6)), ("scale", ()))
    streams, second, reads = ("scale",), PEER, ("scale",)

    def build(self):
        self.weight, self.scale = unset(8, 6), 1.0

    def load(self, name, tensor):
        if name == "scale":
            self.scale = tensor.item()
        else:
            super().load(name, tensor)

    def process(self):
        self.scale *= 2


class CountsItsShards(Composed):
    """vLLM's fused layers do, and a replica that takes their tensors need not."""

    def build(self):
        super().build()
        self.loaded = {}

    def load(self, name, tensor):
        super().load(name, tensor)
        self.loaded.setdefault(name, set()).add(0)


class NotesAList(NotesAFloat):
    second = SHARDS

    def after_loading(self):
        self.scale = [self.scale]

    def process(self): ...


class Dequantizes(Layer):
    """If there is a scale. Without it the weight fills its place all the same."""

    shapes = (("scale", (8, 1)), ("weight", (8, 6)))
    streams, second = ("scale", "weight"), PEER

    def build(self):
        self.weight, self.given = unset(8, 6), {}

    def load(self, name, tensor):
        self.given[name] = tensor

    def after_loading(self):
        self.weight.data.copy_(self.given.pop("weight") * self.given.pop("scale", 1))


# Post-processing.


class Processing(Layer, listed=False):
    second = PEER


class Requantizes(Processing):
    """FP8 with a scale for each fused part, which the kernel wants as one."""

    @classmethod
    def checkpoint(cls, random):
        weights = {f"weight.{part}": random(4, 6).to(FP8) for part in range(2)}
        return weights | {f"scale.{part}": random().abs() for part in range(2)}

    def build(self):
        self.weight = frozen(torch.zeros(8, 6, dtype=FP8))
        self.scale = frozen(torch.full([2], torch.finfo(torch.float32).min))

    def load(self, name, tensor):
        name, part = name.split(".")
        getattr(self, name).data.chunk(2)[int(part)].copy_(tensor)

    def process(self):
        most = self.scale.max()
        for part, scale in zip(self.weight.data.chunk(2), self.scale, strict=True):
            part.copy_(part.float() * scale / most)
        self.weight, self.scale = frozen(self.weight.t()), frozen(most)


class CacheScales(Processing):
    """A scale that may be absent is -1 until it is loaded, and ends as a buffer and a float."""

    shapes = (("weight", (8, 6)), ("k_scale", ()))
    reads = ("_k_scale", "_v_scale", "k_float", "v_float")

    @classmethod
    def checkpoint(cls, random):
        return {"weight": random(8, 6), "k_scale": random().abs()}

    def build(self):
        self.weight, self.k_float, self.v_float = unset(8, 6), 1.0, 1.0
        self.k_scale, self.v_scale = frozen(torch.tensor(-1.0)), frozen(torch.tensor(-1.0))
        self.register_buffer("_k_scale", torch.tensor(1.0))
        self._v_scale = torch.tensor(1.0)

    def process(self):
        self.k_float = self.k_scale.item() if self.k_scale > 0 else 1.0
        self.v_float = self.v_scale.item() if self.v_scale > 0 else self.k_float
        self._k_scale.fill_(self.k_float)
        self._v_scale.fill_(self.v_float)
        del self.k_scale, self.v_scale


class OnlyOnce(Processing):
    def process(self):
        if not (hasattr(self, "is_done") or hasattr(self.weight, "is_shuffled")):
            self.weight.data.copy_(self.weight.flip(0))
        self.is_done = self.weight.is_shuffled = self.quant_method.is_done = True


class Repacks(Processing):
    """Marlin: other shapes, an order that depends on the values, and scratch space."""

    shapes, reads = (("weight", LARGE),), ("order", "workspace")

    def process(self):
        self.order = self.weight.sum(0).argsort()
        self.weight = frozen(self.weight[:, self.order].reshape(16, -1).half())
        self.workspace = torch.zeros(4, dtype=torch.int32)


class QuantizesOnLoad(Processing):
    shapes = (("weight", LARGE),)

    def build(self):
        self.weight = frozen(torch.empty(LARGE, device="meta"))

    def process(self):
        scale = self.weight.abs().max() / 448
        self.weight, self.scale = frozen((self.weight / scale).to(FP8).t()), frozen(scale)


class HidesTensors(Processing):
    def process(self):
        doubled = self.weight * 2
        self.kernel = lambda: doubled
        self.quant_method.more = SimpleNamespace(of={"rows": (1, [self.weight.sum(1)])})
        del self.weight

    def used(self):
        return {"doubled": self.kernel(), "rows": self.quant_method.more.of["rows"][1][0]}


class Wrapper:
    __module__ = "triton_kernels.tensor"  # Which is not Triton.

    def __init__(self, data):
        self.data = data


class WrapsItsScales(Processing):
    def process(self):
        self.scales = Wrapper(self.weight.amax(1))

    def used(self):
        return super().used() | {"scales": self.scales.data}


class HasAnOpaqueHandle(Layer):
    def process(self):
        self.handle = memoryview(self.weight.numpy(force=True).tobytes())

    def used(self):
        return {"handle": bytes(self.handle)}


class NotesAFloatOnItsParameter(Processing):
    def process(self):
        self.weight.most = self.weight.max().item()

    def used(self):
        return super().used() | {"most": self.weight.most}


class AppendsAFloat(Layer):
    reads = ("scales",)

    def build(self):
        super().build()
        self.scales = []

    def process(self):
        self.scales.append(self.weight.max().item())


class ListsItsValues(Processing):
    reads = ("first",)

    def process(self):
        self.first = self.weight.tolist()[0][0]


class ScalesATable(Processing):
    """In place, and the table is neither a parameter nor in the checkpoint."""

    reads = ("table",)

    def build(self):
        super().build()
        self.register_buffer("table", torch.arange(6.0), persistent=False)

    def process(self):
        self.table.add_(self.weight[0])


class AbsorbsLater(Processing):
    """vLLM's MLA takes views and copies of a weight after all layers have had their turn."""

    reads = ("view", "copy")

    def after_processing(self):
        self.view, self.copy = self.weight.t()[:2], self.weight.t()[2:].contiguous()


class ReplacesLater(Processing):
    reads = ("original",)

    def after_processing(self):
        self.original, self.weight = self.weight.data, frozen(self.weight * 2)


class TransposesLater(Processing):
    shapes = (("weight", (6, 6)),)

    def after_processing(self):
        self.weight = frozen(self.weight.t())


# Those that cannot be updated, or not be loaded by a trace.


class HoldsItsParameter(Layer, listed=False):
    def build(self):
        weight = self.weight = unset(8, 6)
        self.fill = lambda tensor: weight.data.copy_(tensor)

    def load(self, name, tensor):
        self.fill(tensor)


class FlipsByAFlag(Layer, listed=False):
    shapes = (("flag", ()), ("weight", (6, 6)))

    @classmethod
    def checkpoint(cls, random):
        return {"flag": torch.tensor(True), "weight": random(6, 6)}

    def build(self):
        self.weight = unset(6, 6)

    def load(self, name, tensor):
        if name == "flag":
            self.flips = bool(tensor)
        else:
            super().load(name, tensor.t() if self.flips else tensor)


# For speed, those that cannot hide each other's faults share a model.
MODELS = {
    "copying": [Plain, Fused, Interleaved, TransposedExperts, MappedExperts, PaddedVocabulary],
    "sharing": [Tied, ViewMadeAtBuild, CachesItsParameters],
    "computing": [InInferenceMode, Composed, CountsItsShards, Latent, Accumulates, Dequantizes],
    "deriving": [DerivedNorm, DerivedInAThread, DerivedUnlessOnMeta, ClearsWhatItDerives],
    "keeping": [KeepsAViewOfItsParameter, KeepsWhatItIsGiven, ReplacesItsParameter],
    "quantizing": [Requantizes, CacheScales, Repacks, HidesTensors, WrapsItsScales],
    "later": [AbsorbsLater, ReplacesLater, TransposesLater],
}
_SHARING = {kind for kinds in MODELS.values() for kind in kinds}
MODELS |= {kind.__name__: [kind] for kind in ALL if kind not in _SHARING}
