"""One tensor-parallel rank of a Llama, laid out as inference engines lay it out.

The trainer holds half the rows of every weight. A rank here holds half the heads, with Q, K and V
fused into one matrix, gate and up into another, and half the columns of the output projections.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F

import weightwire as ww
from task import (
    HEAD_SIZE,
    HEADS,
    HIDDEN,
    INTERMEDIATE,
    KV_HEADS,
    LAYERS,
    NORM_EPSILON,
    ROPE_THETA,
    VOCAB,
    WORKER_RANKS,
)

Views = dict[str, torch.Tensor | ww.Shard]

QKV_ROWS = [heads // WORKER_RANKS * HEAD_SIZE for heads in (HEADS, KV_HEADS, KV_HEADS)]
MLP_ROWS = INTERMEDIATE // WORKER_RANKS


class ParallelLlama:
    def __init__(self) -> None:
        self.embedding = unfilled(VOCAB, HIDDEN)
        self.layers = [Layer() for _ in range(LAYERS)]
        self.norm = unfilled(HIDDEN)
        self.head = unfilled(VOCAB, HIDDEN)

    def views(self) -> Views:
        """Where this rank keeps its part of each of the trainer's tensors, by name."""
        views: Views = {
            "model.embed_tokens.weight": self.embedding,
            "model.norm.weight": self.norm,
            "lm_head.weight": self.head,
        }
        for index, layer in enumerate(self.layers):
            for name, view in layer.views().items():
                views[f"model.layers.{index}.{name}.weight"] = view
        return views

    def next_log_probs(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding[tokens]
        for layer in self.layers:
            hidden = hidden + layer.attention(hidden)
            hidden = hidden + layer.mlp(hidden)
        return F.linear(normalize(hidden[:, -1], self.norm), self.head).log_softmax(-1)


class Layer:
    def __init__(self) -> None:
        self.attention_norm = unfilled(HIDDEN)
        self.qkv = unfilled(sum(QKV_ROWS), HIDDEN)
        self.out = unfilled(HIDDEN, QKV_ROWS[0])
        self.mlp_norm = unfilled(HIDDEN)
        self.gate_up = unfilled(2 * MLP_ROWS, HIDDEN)
        self.down = unfilled(HIDDEN, MLP_ROWS)

    def views(self) -> Views:
        q, k, v = self.qkv.split(QKV_ROWS)
        gate, up = self.gate_up.chunk(2)
        return {
            "input_layernorm": self.attention_norm,
            "self_attn.q_proj": own_rows(q),
            "self_attn.k_proj": own_rows(k),
            "self_attn.v_proj": own_rows(v),
            "self_attn.o_proj": own_columns(self.out),
            "post_attention_layernorm": self.mlp_norm,
            "mlp.gate_proj": own_rows(gate),
            "mlp.up_proj": own_rows(up),
            "mlp.down_proj": own_columns(self.down),
        }

    def attention(self, hidden: torch.Tensor) -> torch.Tensor:
        qkv = F.linear(normalize(hidden, self.attention_norm), self.qkv).split(QKV_ROWS, -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for part in qkv)
        heads = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        return sum_over_ranks(F.linear(heads.transpose(1, 2).flatten(2), self.out))

    def mlp(self, hidden: torch.Tensor) -> torch.Tensor:
        gate, up = F.linear(normalize(hidden, self.mlp_norm), self.gate_up).chunk(2, -1)
        return sum_over_ranks(F.linear(F.silu(gate) * up, self.down))


def own_rows(view: torch.Tensor) -> ww.Shard:
    rows, columns = view.shape
    return ww.Shard(view, (dist.get_rank() * rows, 0), (WORKER_RANKS * rows, columns))


def own_columns(view: torch.Tensor) -> ww.Shard:
    rows, columns = view.shape
    return ww.Shard(view, (0, dist.get_rank() * columns), (rows, WORKER_RANKS * columns))


def unfilled(*shape: int) -> torch.Tensor:
    """NaN, so that a weight which no pull fills cannot pass for a real one."""
    return torch.full(shape, torch.nan)


def sum_over_ranks(partial: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(partial)
    return partial


def normalize(hidden: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.rms_norm(hidden, (HIDDEN,), weight, NORM_EPSILON)


def rotate(heads: torch.Tensor) -> torch.Tensor:
    frequencies = ROPE_THETA ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    angles = torch.outer(torch.arange(heads.shape[-2]), frequencies)
    cos, sin = angles.cos(), angles.sin()
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
