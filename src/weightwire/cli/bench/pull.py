"""The `pull` suite: one reader of a whole model, beside the limits of the hardware."""

import importlib.util
import math
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from weightwire.cli.bench import registration
from weightwire.cli.bench.pull_cases import FILE_CASES, Pair
from weightwire.cli.bench.pull_targets import COMPARISONS, routed
from weightwire.cli.bench.rounds import Cases, Run, Turns, part_way
from weightwire.errors import InvalidInput

FULL_BYTES = 2_060_000_000

Wanted = Callable[[str], bool]
Peers = Callable[[str, int, Wanted], AbstractContextManager[Cases]]
"""Given a shape, a size and which names are wanted, more cases to interleave."""

_IDLE, _SMALL, _REGISTERING, _HELP = "idle holder", "small pull", "registering", "help"

# Shares of a time limit. What one part leaves goes to the next.
_REGISTERING_TO_A_SHAPE = 1 / 3
_BEFORE_NIXL = 2 / 3
_BEFORE_IDLING = 0.8


def measure(
    run: Run, shapes: Sequence[str], nbytes: int, only: re.Pattern[str], peers: Peers | None
) -> dict[str, Any]:
    names = _possible(run)
    matching = list(filter(only.search, names))

    def wanted(name: str) -> bool:
        is_a_baseline = any(row.baseline == name and row.case in matching for row in COMPARISONS)
        return is_a_baseline or bool(only.search(name))

    if not matching and not (peers and any(only.search(row.baseline) for row in COMPARISONS)):
        raise InvalidInput(f"--only matches no case: here there are {'; '.join(names)}")
    names = list(filter(wanted, names))
    results: dict[str, Any] = {"shapes": {}}
    for done, shape in enumerate(shapes):
        parts = len(shapes) - done + _REGISTERING_TO_A_SHAPE * (_REGISTERING in names)
        deadline = part_way(run.deadline, 1 / parts)
        with peers(shape, nbytes, wanted) if peers else nullcontext({}) as more:
            if result := _measure(run, shape, nbytes, names, more, deadline):
                results["shapes"][shape] = result
    if _REGISTERING in names:
        results["registering"] = registration.measure(run, nbytes)
    if _HELP in names:
        results["help_seconds"] = statistics.median(_time_help() for _ in range(5))
    return results


def _possible(run: Run) -> list[str]:
    rig = run.rig
    pair = Pair(rig, "", 0)
    names = [*pair.cases(), _IDLE]
    if "device" not in pair.route:
        names += [_SMALL] if rig.paired else [_SMALL, _HELP]
    if not rig.paired:
        names.append(_REGISTERING)
    if lacking := [host.ip for host in (rig.there, rig.here) if not host.nixl]:
        where = f" on {' or '.join(dict.fromkeys(lacking))}" if rig.paired else ""
        why = "is not encrypted" if rig.settings.requires_tls else f"is not installed{where}"
        run.notes.append(f"NIXL {why}, so its cases are left out")
        names = [name for name in names if not _uses_nixl(name)]
    if not rig.paired and importlib.util.find_spec("safetensors") is None:
        run.notes.append("safetensors is not installed, so `load` is left out")
        names = [name for name in names if name not in FILE_CASES]
    return names


def _measure(
    run: Run, shape: str, nbytes: int, names: Sequence[str], more: Cases, deadline: float
) -> dict[str, Any] | None:
    pair = Pair(run.rig, shape, nbytes)
    cases = {name: case for name, case in pair.cases().items() if name in names} | dict(more)
    turns = Turns(run, shape, partial(pair.start, any(name in cases for name in FILE_CASES)))
    if math.isfinite(deadline):
        # Without RDMA, NIXL may be very slow with device memory. It must not cost the rest a round.
        last = {name: cases.pop(name) for name in list(filter(_uses_nixl, cases))}
        turns.take(cases, part_way(deadline, _BEFORE_NIXL if last else _BEFORE_IDLING))
        turns.take(last, part_way(deadline, _BEFORE_IDLING))
    else:
        turns.take(cases)
    others: dict[str, Any] = {}
    if _IDLE in names:
        has_nixl = run.rig.here.nixl and run.rig.there.nixl
        transport = (
            "nixl" if has_nixl and routed("nixl", *pair.route) not in turns.dropped else "tcp"
        )
        others["idle"] = turns.once(_IDLE, partial(pair.idle_holder, transport), deadline)
    if _SMALL in names:
        others["small_pull_seconds"] = turns.once(_SMALL, pair.small_pull_seconds, deadline)
    turns.stop()
    return pair.facts | turns.figures | others if "nbytes" in pair.facts else None


def _uses_nixl(name: str) -> bool:
    return "nixl" in name.lower() or name == _REGISTERING


def _time_help() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "weightwire", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began
