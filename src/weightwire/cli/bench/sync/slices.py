"""Half of each matrix as columns, against the same number of bytes as rows."""

from functools import partial
from itertools import product
from typing import Any

from weightwire.cli.bench.rounds import take_turns
from weightwire.cli.bench.sync.steps import TRANSPORTS
from weightwire.cli.worker import Worker, call_all
from weightwire.client import serve

AXES = ("rows", "columns")


def measure(nbytes: int, rounds: int) -> dict[str, Any]:
    stages: dict[str, list[dict[str, float]]] = {}
    with (
        serve(store="sqlite://") as coordinator,
        Worker("weightwire.cli.bench.pull_ends:Sender") as sender,
        Worker("weightwire.cli.bench.sync.slices_end:Reader") as reader,
    ):
        _, sizes = call_all([sender, reader], "build", coordinator.address, "matrices", nbytes)

        def pull(transport: str, axis: str) -> float:
            step = sender.call("advance")
            sender.call("publish")
            seconds, by_stage = reader.call("pull_and_compare", transport, axis, step)
            stages.setdefault(f"{transport} {axis}", []).append(by_stage)
            return float(seconds)

        cases = {" ".join(case): partial(pull, *case) for case in product(TRANSPORTS, AXES)}
        seconds = take_turns("slices", cases, rounds)
    return {**sizes, **seconds, "stages": {case: pulls[1:] for case, pulls in stages.items()}}
