"""Puts the one real model into the Hub's cache, before the tests lose their network."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)


def smollm2():
    """The snapshot's folder. Only one that is incomplete needs the Hub."""
    paths = [try_to_load_from_cache(SMOLLM2, name) for name in FILES]
    if not all(isinstance(path, str) for path in paths):
        # By file, because a mirror may name a commit for `main` that it cannot list.
        paths = [hf_hub_download(SMOLLM2, name) for name in FILES]
    (folder,) = {Path(path).parent for path in paths}
    return str(folder)


if __name__ == "__main__":
    smollm2()
