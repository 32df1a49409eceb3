"""Layer order: the order in which a forward pass meets tensors, as far as their names show it."""

import re

_NUMBER = re.compile(r"([0-9]+)")
_LAYER = re.compile(r"(^|\.)[0-9]+(\.|$)")
_EMBEDDING = re.compile(r"embed|(^|\.)w[tp]e\.")


def layer_order(name: str) -> tuple[int, list[tuple[int, str]]]:
    """A sort key: embeddings, then numbered layers with 2 before 10, then all else."""
    stage = 1 if _LAYER.search(name) else 0 if _EMBEDDING.search(name) else 2
    parts = _NUMBER.split(name)
    return stage, [(len(part) if at % 2 else 0, part) for at, part in enumerate(parts)]
