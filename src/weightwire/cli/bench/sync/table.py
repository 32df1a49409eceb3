"""The suite's results: first every target in one table, and then where the time went."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

from weightwire.cli.bench.sync.plans import FULL_SPLIT
from weightwire.cli.bench.sync.steps import TRANSPORTS
from weightwire.cli.output import say, say_table
from weightwire.telemetry import format_bytes

_MOST_WIRE_BYTES = 1.02
_LEAST_SPEEDUP = {"checkpoint": 4, "broadcast": 2}
_LEAST_COLUMN_RATE = 0.6
_MOST_PLAN_SECONDS = {"first": 2, "cached": 0.01}

_Row = list[str]


def say_results(results: dict[str, Any]) -> None:
    steps, slices, plans = results.get("steps", {}), results.get("slices"), results.get("plans")
    rows = [["MEASURE", "WEIGHTWIRE", "BASELINE", "RATIO", "TARGET", ""]]
    lines: list[str] = []
    for shape, result in steps.items():
        rows += _step_rows(shape, result)
        lines += ["", *_step_details(shape, result)]
    if slices:
        rows += _slice_rows(slices)
        lines += ["", *_slice_details(slices)]
    if plans:
        rows += _plan_rows(plans)
        lines += ["", *map(_plan_details, plans)]
    say_table(rows)
    for line in lines:
        say(line)


def _step_rows(shape: str, result: dict[str, Any]) -> Iterator[_Row]:
    moved, kept = median(result["loopback_bytes"]["tcp"]), result["kept_bytes"]
    yield [
        f"{shape}: bytes on the wire, against those kept",
        format_bytes(moved),
        format_bytes(kept),
        f"{moved / kept:.3f}",
        # Fewer bytes than were kept would mean that this kernel does not count them.
        *_verdict(f"{_MOST_WIRE_BYTES:g}", kept <= moved <= _MOST_WIRE_BYTES * kept),
    ]
    for baseline, target in _LEAST_SPEEDUP.items():
        for transport in TRANSPORTS:
            ours, theirs = (median(result["seconds"][each]) for each in (transport, baseline))
            yield [
                f"{shape}: {transport}, against {baseline}",
                f"{ours:.3f} s",
                f"{theirs:.3f} s",
                f"{theirs / ours:.2f}",
                *_verdict(f"{target:g}", theirs / ours >= target),
            ]


def _slice_rows(result: dict[str, Any]) -> Iterator[_Row]:
    for transport in TRANSPORTS:
        columns, rows = (
            result["nbytes"] / median(result["seconds"][f"{transport} {axis}"]) / 1e9
            for axis in ("columns", "rows")
        )
        yield [
            f"columns: {transport}, against rows",
            f"{columns:.2f} GB/s",
            f"{rows:.2f} GB/s",
            f"{columns / rows:.2f}",
            *_verdict(f"{_LEAST_COLUMN_RATE:g}", columns / rows >= _LEAST_COLUMN_RATE),
        ]


def _plan_rows(sizes: Sequence[dict[str, Any]]) -> Iterator[_Row]:
    smallest, largest = sizes[0], sizes[-1]
    for kind, target in _MOST_PLAN_SECONDS.items():
        seconds = median(largest[f"{kind}_seconds"])
        judged = largest["split_tensors"] == FULL_SPLIT
        verdict = _verdict(_show(target), seconds < target) if judged else ["", ""]
        yield [f"plan: {kind}", _show(seconds), "", "", *verdict]
    large, small = (median(size["first_seconds"]) for size in (largest, smallest))
    growth = largest["split_tensors"] / smallest["split_tensors"]
    name = f"plan: first, against 1/{growth:.2g} of the tensors"
    yield [name, _show(large), _show(small), f"{large / small:.2f}", f"about {growth:.2g}", ""]


def _step_details(shape: str, result: dict[str, Any]) -> Iterator[str]:
    place = "in memory" if result["checkpoint_in_ram"] else "on disk"
    size = format_bytes(result["nbytes"])
    yield f"{shape}: {result['tensors']:,} tensors, {size}, with the checkpoint {place}"
    wire = result["first_loopback_bytes"]["tcp"] / result["kept_bytes"]
    yield f"  first step: {_list(result['first_seconds'])}; bytes on the wire {wire:.3f}"
    for transport, steps in result["stages"].items():
        for side in ("trainer", "reader"):
            yield f"  {transport}, {side}: {_list(_medians([step[side] for step in steps]))}"


def _slice_details(result: dict[str, Any]) -> Iterator[str]:
    yield f"columns: {format_bytes(result['nbytes'])} in runs of {result['run_bytes']:,} bytes"
    for case, pulls in result["stages"].items():
        yield f"  {case}: {_list(_medians(pulls))}"


def _plan_details(size: dict[str, Any]) -> str:
    return (
        f"plan of {size['split_tensors']:,} split and {size['whole_tensors']:,} whole: "
        f"first {_show(median(size['first_seconds']))} ({_list(_medians(size['first_stages']))}), "
        f"cached {_show(median(size['cached_seconds']))}"
    )


def _verdict(target: str, met: bool) -> list[str]:
    return [target, "met" if met else "MISSED"]


def _medians(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    stages = dict.fromkeys(stage for run in runs for stage in run)
    return {stage: median(run.get(stage, 0) for run in runs) for stage in stages}


def _list(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {_show(each)}" for name, each in seconds.items())


def _show(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
