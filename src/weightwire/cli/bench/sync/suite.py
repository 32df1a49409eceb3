"""Runs the chosen parts of the suite."""

from collections.abc import Sequence
from typing import Any

from weightwire.cli.bench.sync import plans, slices, steps

PARTS = ("steps", "slices", "plans")

# A checkpoint's time follows the count of tensors, so a larger MoE takes it minutes in each round.
_FULL_BYTES = {"dense": 1_030_000_000, "moe": 206_000_000, "matrices": 1 << 30}


def measure(
    parts: Sequence[str], shapes: Sequence[str], nbytes: int | None, rounds: int
) -> dict[str, Any]:
    sizes = _FULL_BYTES if nbytes is None else dict.fromkeys(_FULL_BYTES, nbytes)
    results: dict[str, Any] = {}
    if "steps" in parts:
        results["steps"] = {shape: steps.measure(shape, sizes[shape], rounds) for shape in shapes}
    if "slices" in parts:
        results["slices"] = slices.measure(sizes["matrices"], rounds)
    if "plans" in parts:
        results["plans"] = plans.measure(min(sizes["moe"] / _FULL_BYTES["moe"], 1), rounds)
    return results
