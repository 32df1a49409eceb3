"""Puts the one real model into the Hub's cache, before the tests lose their network."""

from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDED = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def smollm2():
    """The snapshot's folder. Only one that is incomplete needs the Hub."""
    cached = [try_to_load_from_cache(SMOLLM2, name) for name in NEEDED]
    if all(isinstance(path, str) for path in cached):
        return str(Path(cached[0]).parent)
    files = ["*.safetensors", "*.json", "merges.txt"]
    return snapshot_download(SMOLLM2, allow_patterns=files, ignore_patterns="*/*")


if __name__ == "__main__":
    smollm2()
