"""Runs every case once in each round, so that a machine whose speed drifts treats all alike."""

from collections.abc import Callable, Mapping
from typing import Any

from weightwire.cli.output import note

Cases = Mapping[str, Callable[[], float]]
"""Each case moves the model once, and returns the seconds that this took."""


def take_turns(label: str, cases: Cases, rounds: int) -> dict[str, Any]:
    """Each case's seconds, in a first round and in `rounds` more."""
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for number in range(rounds + 1):
        note(f"{label}: " + (f"round {number} of {rounds}" if number else "first moves"))
        for name, case in cases.items():
            seconds[name].append(case())
    return {
        "first_seconds": {name: times[0] for name, times in seconds.items()},
        "seconds": {name: times[1:] for name, times in seconds.items()},
    }
