"""The built-in mapping, from Megatron's names to those of Llama and Qwen checkpoints."""

from typing import Any

from weightwire.integrations.megatron.rules import (
    Rule,
    gated,
    interleaved,
    norm,
    split,
    vocabulary,
    whole,
)

TIED = {"embedding.word_embeddings.weight", "output_layer.weight"}  # They may share a name.

_EMBEDDING = "model.embed_tokens.weight"
_OURS, _THEIRS = "decoder.layers.*", "model.layers.*"


def built_in(chunk: Any, vocab_size: int) -> dict[str, Rule]:
    # A tied model has an output layer of its own only on a later stage, as a copy of the embedding.
    head = _EMBEDDING if chunk.share_embeddings_and_output_weights else "lm_head.weight"
    # Qwen's shared expert has a gate. Families whose has none, like GLM, name it in the plural.
    shared = "shared_expert" if chunk.config.moe_shared_expert_gate else "shared_experts"
    return {
        "embedding.word_embeddings.weight": vocabulary(_EMBEDDING, vocab_size),
        "output_layer.weight": vocabulary(head, vocab_size),
        "decoder.final_layernorm.weight": norm("model.norm.weight"),
        **_norms(),
        **_attention(f"{_OURS}.self_attention", f"{_THEIRS}.self_attn"),
        **_mlp(f"{_OURS}.mlp", f"{_THEIRS}.mlp"),
        **_mlp(f"{_OURS}.mlp.experts.*", f"{_THEIRS}.mlp.experts.*"),
        **_mlp(f"{_OURS}.mlp.shared_experts", f"{_THEIRS}.mlp.{shared}"),
        f"{_OURS}.mlp.shared_experts.gate_weight": whole(f"{_THEIRS}.mlp.{shared}_gate.weight"),
        f"{_OURS}.mlp.router.weight": whole(f"{_THEIRS}.mlp.gate.weight"),
        f"{_OURS}.mlp.router.expert_bias": whole(f"{_THEIRS}.mlp.gate.e_score_correction_bias"),
    }


def _norms() -> dict[str, Rule]:
    names = {
        "input_layernorm.weight": "input_layernorm",
        "pre_mlp_layernorm.weight": "post_attention_layernorm",
        "self_attention.q_layernorm.weight": "self_attn.q_norm",
        "self_attention.k_layernorm.weight": "self_attn.k_norm",
        # Transformer Engine folds a norm into the layer that follows it.
        "self_attention.linear_qkv.layer_norm_weight": "input_layernorm",
        "mlp.linear_fc1.layer_norm_weight": "post_attention_layernorm",
    }
    return {f"{_OURS}.{ours}": norm(f"{_THEIRS}.{theirs}.weight") for ours, theirs in names.items()}


def _attention(ours: str, theirs: str) -> dict[str, Rule]:
    return {
        **{
            f"{ours}.linear_qkv.{kind}": interleaved(*(f"{theirs}.{x}_proj.{kind}" for x in "qkv"))
            for kind in ("weight", "bias")
        },
        f"{ours}.linear_proj.weight": split(f"{theirs}.o_proj.weight", dim=1),
        f"{ours}.linear_proj.bias": whole(f"{theirs}.o_proj.bias"),
    }


def _mlp(ours: str, theirs: str) -> dict[str, Rule]:
    gate, up, down = (f"{theirs}.{name}_proj" for name in ("gate", "up", "down"))
    return {
        f"{ours}.linear_fc1.weight": gated(f"{gate}.weight", f"{up}.weight"),
        f"{ours}.linear_fc1.bias": gated(f"{gate}.bias", f"{up}.bias"),
        f"{ours}.linear_fc2.weight": split(f"{down}.weight", dim=1),
        f"{ours}.linear_fc2.bias": whole(f"{down}.bias"),
    }
