"""One reader's plan for a version of very many shards, at three sizes. No tensor exists."""

from typing import Any

from weightwire.cli.output import note
from weightwire.cli.worker import Worker

RANKS = 256
FULL_SPLIT = 1000
WHOLE_PER_SPLIT = 99

_SIZES = (1 / 4, 1 / 2, 1)


def measure(share: float, rounds: int) -> list[dict[str, Any]]:
    """`share` is the part of the full count of tensors that the largest size has."""
    largest = max(FULL_SPLIT * share, 1 / min(_SIZES))
    plans: dict[int, list[Any]] = {round(largest * size): [] for size in _SIZES}
    for number in range(1, rounds + 1):
        note(f"plans: round {number} of {rounds}")
        for split, times in plans.items():
            # A new process, so that nothing at all is cached for the first plan.
            with Worker("weightwire.cli.bench.sync.plans_end:Planner") as planner:
                times.append(planner.call("measure", RANKS, split, split * WHOLE_PER_SPLIT))
    return [
        {
            "ranks": RANKS,
            "split_tensors": split,
            "whole_tensors": split * WHOLE_PER_SPLIT,
            **{key: [each[key] for each in times] for key in times[0]},
        }
        for split, times in plans.items()
    ]
