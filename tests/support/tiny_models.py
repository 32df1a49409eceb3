"""Tiny generated checkpoints, and what transformers itself makes of them."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from weightwire.integrations.transformers import materialize

transformers.logging.disable_progress_bar()

TOKENS = torch.tensor([[1, 500, 1000, 7, 333, 999, 42, 750], [3, 2, 1, 800, 250, 251, 600, 0]])

# Nothing divides the vocabulary, and four ranks are more than the KV heads.
_COMMON = {
    "vocab_size": 1001,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),
    "qwen2-moe": ("qwen2_moe", {**_EXPERTS, "shared_expert_intermediate_size": 40}),
    "qwen3-moe": ("qwen3_moe", {**_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "five-experts": ("qwen3_moe", {**_EXPERTS, "num_experts": 5}),
    "two-experts": ("qwen3_moe", {**_EXPERTS, "num_experts": 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "glm4-moe": ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2}),
    "gemma3": ("gemma3_text", {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0}),
}


def generated(family, seed=0, **changes):
    kind, own = _FAMILIES[family]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON | own | changes))
    generator = torch.Generator().manual_seed(seed)
    # Norms start as ones and biases as zeros, which would hide any mix-up among them.
    for name, tensor in model.state_dict().items():
        tensor.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    return model.eval()


def saved(family, folder, seed=0):
    generated(family, seed).save_pretrained(folder)
    return str(folder)


def loaded(folder):
    """The independent load, in which weightwire has no part."""
    return AutoModelForCausalLM.from_pretrained(folder)


def on_meta(folder, **changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, **changes))


def blank(folder, **changes):
    return spoiled(materialize(on_meta(folder, **changes)))


def spoiled(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
    return model


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


def assert_same(model, expected):
    """Logits alone would miss an expert that no token chose."""
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(model), logits(expected))
