"""The benchmark's two shapes of model. Needs only torch and numpy, so other tools can share it."""

from typing import Any

import numpy as np
import torch

_DENSE_BYTES = 2.06e9
_EXPERT = (168, 128)  # 42 KiB of bfloat16.
_EXPERTS_AT_FULL_SIZE = 50_000
_NOISE = 1 << 20


def shapes_of(shape: str, nbytes: int) -> dict[str, tuple[int, ...]]:
    """At 2.06 GB, "dense" is a Llama of 291 tensors and "moe" is 50,000 tensors of 42 KiB."""
    scale = nbytes / _DENSE_BYTES
    if shape == "moe":
        count = max(round(_EXPERTS_AT_FULL_SIZE * scale), 1)
        return {
            f"model.layers.{n // 768}.mlp.experts.{n % 768}.weight": _EXPERT for n in range(count)
        }
    hidden, heads, inner, vocabulary = (
        max(round(n * scale**0.5), 1) for n in (1536, 512, 4960, 32000)
    )
    layer = {
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (heads, hidden),
        "self_attn.v_proj": (heads, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        **{
            f"model.layers.{n}.{part}.weight": size
            for n in range(32)
            for part, size in layer.items()
        },
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }


class Model:
    """Separately allocated, touched tensors. At step `n` a word is its first value plus `n`."""

    def __init__(self, shape: str, nbytes: int) -> None:
        sizes = shapes_of(shape, nbytes)
        self.tensors = {
            name: torch.empty(size, dtype=torch.bfloat16) for name, size in sizes.items()
        }
        self.nbytes = sum(tensor.nbytes for tensor in self.tensors.values())
        self.runs = np.array([(t.data_ptr(), t.nbytes) for t in self.tensors.values()], np.int64)
        # Through numpy, because torch's idle threads would spin on into the timed part.
        self._words: list[Any] = [
            t.view(torch.int16).view(-1).numpy() for t in self.tensors.values()
        ]
        noise = np.random.default_rng(0).integers(-(2**15), 2**15, 2 * _NOISE, dtype=np.int16)
        for number, words in enumerate(self._words):
            for start in range(0, len(words), _NOISE):
                part, offset = words[start : start + _NOISE], (17 * number + start // 999) % _NOISE
                part[:] = noise[offset : offset + len(part)]

    def advance(self) -> None:
        """Change every word, and so every block."""
        for words in self._words:
            words += 1

    def is_at_step(self, step: int, first: "Model") -> bool:
        pairs = zip(self._words, first._words, strict=True)
        return all(np.array_equal(ours, theirs + np.int16(step)) for ours, theirs in pairs)
