"""Tiny checkpoints that both engines run, and the tokens that transformers makes of them."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import tiny_models

# A ragged batch. The last prompt spans four KV blocks, so a stale prefix cache changes its answer.
PROMPTS = [[5, 17, 42], [300, 7, 7, 1000, 256, 11, 980], list(range(10, 990, 7))]
NEW_TOKENS = 12

# Every size divides between two ranks but the vocabulary of 1001, which the engines must pad.
# vLLM's CPU backends want multiples of 32 on each rank.
_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
KINDS = {
    "llama": _SIZES,
    "llama-tied": _SIZES,
    "qwen3": _SIZES,  # vLLM runs this with a class of its own, and Llama with transformers'.
    "qwen3-moe": _SIZES | {"moe_intermediate_size": 64, "mlp_only_layers": []},
}


def generated(kind, seed=0, **changes):
    return tiny_models.generated(kind, seed, **KINDS[kind] | changes)


def save(kind, folder, seed=0, dtype=torch.float32, **changes):
    """There is no tokenizer. `--quantization onload` is meant for `dtype=torch.bfloat16`."""
    generated(kind, seed, **changes).to(dtype).save_pretrained(folder)
    return str(folder)


def save_permuted(folder, seed=0):
    """A Llama for `--quantization permuted`: int8 linear weights, with a scale for each row."""
    file = Path(save("llama", folder, seed), "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax(1, keepdim=True) / 127
        tensors[name] = (tensors[name] / scale).round().to(torch.int8)
        tensors[f"{name}_scale"] = scale
    save_file(tensors, file, {"format": "pt"})
    return str(folder)


def _loaded(folder):
    file = Path(folder, "model.safetensors")
    tensors = load_file(file) if file.exists() else {}
    if not (scales := [name for name in tensors if name.endswith(".weight_scale")]):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name in scales:
        weight = name.removesuffix("_scale")
        tensors[weight] = tensors[weight] * tensors.pop(name)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.load_state_dict(tensors)
    return model.eval()


def greedy_tokens(folder, prompts=PROMPTS):
    """What a server's `tokens` must give, `save_permuted` included. No token ends an answer."""
    model = _loaded(folder)
    model.generation_config.eos_token_id = None
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    return [model.generate(torch.tensor([p]), **greedy)[0, len(p) :].tolist() for p in prompts]
