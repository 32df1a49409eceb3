"""The suite's results: first every target in one table, and then where the time went."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from statistics import median
from typing import Any

from weightwire.cli.bench.style import PLAIN, Style, verdict
from weightwire.cli.bench.sync.plans import FULL_SPLIT
from weightwire.errors import first_few
from weightwire.telemetry import format_bytes

_MOST_WIRE_BYTES = 1.02
_LEAST_SPEEDUP = {"checkpoint": 4, "broadcast": 2}
_LEAST_COLUMN_RATE = 0.6
_MOST_PLAN_SECONDS = {"first": 2, "cached": 0.01}

_Row = list[str]


def say_results(results: dict[str, Any], style: Style = PLAIN) -> None:
    steps, slices, plans = results.get("steps", {}), results.get("slices"), results.get("plans")
    rows = [["MEASURE", "WEIGHTWIRE", "BASELINE", "RATIO", "TARGET", ""]]
    for shape, result in steps.items():
        rows += _step_rows(shape, result)
    if slices:
        rows += _slice_rows(slices)
    if plans:
        rows += _plan_rows(plans)
    style.table(rows)
    for shape, result in steps.items():
        _say_step(shape, result, style)
    if slices:
        _say_slices(slices, style)
    for line in ("", *map(_plan_details, plans)) if plans else ():
        style.detail(line)


def _step_rows(shape: str, result: dict[str, Any]) -> Iterator[_Row]:
    seconds = {method: median(times) for method, times in result["seconds"].items()}
    if "tcp" in seconds:
        moved, kept = median(result["loopback_bytes"]["tcp"]), result["kept_bytes"]
        yield [
            f"{shape}: bytes on the wire, against those kept",
            format_bytes(moved),
            format_bytes(kept),
            f"{moved / kept:.3f}",
            # Fewer bytes than were kept would mean that this kernel does not count them.
            f"{_MOST_WIRE_BYTES:g}",
            verdict(kept <= moved <= _MOST_WIRE_BYTES * kept),
        ]
    baselines = [baseline for baseline in _LEAST_SPEEDUP if baseline in seconds]
    for baseline, transport in product(baselines, result["stages"]):
        ours, theirs, target = seconds[transport], seconds[baseline], _LEAST_SPEEDUP[baseline]
        yield [
            f"{shape}: {_marked(transport, result)}, against {baseline}",
            f"{ours:.3f} s",
            f"{theirs:.3f} s",
            f"{theirs / ours:.2f}",
            f"{target:g}",
            verdict(theirs / ours >= target),
        ]
    for transport in () if baselines else result["stages"]:
        yield [f"{shape}: {_marked(transport, result)}", f"{seconds[transport]:.3f} s", *[""] * 4]


def _slice_rows(result: dict[str, Any]) -> Iterator[_Row]:
    rate = {case: result["nbytes"] / median(each) / 1e9 for case, each in result["seconds"].items()}
    for transport in dict.fromkeys(case.split()[0] for case in rate):
        columns, rows = rate.get(f"{transport} columns"), rate.get(f"{transport} rows")
        if columns and rows:
            yield [
                f"columns: {_marked(transport, result)}, against rows",
                f"{columns:.2f} GB/s",
                f"{rows:.2f} GB/s",
                f"{columns / rows:.2f}",
                f"{_LEAST_COLUMN_RATE:g}",
                verdict(columns / rows >= _LEAST_COLUMN_RATE),
            ]


def _marked(transport: str, result: dict[str, Any]) -> str:
    return transport + "*" * (transport in result["fallbacks"])


def _say_fallbacks(result: dict[str, Any], style: Style) -> None:
    for transport, fallbacks in result["fallbacks"].items():
        style.line(f"  * {transport}: {first_few(fallbacks, separator='; ')}")


def _plan_rows(sizes: Sequence[dict[str, Any]]) -> Iterator[_Row]:
    smallest, largest = sizes[0], sizes[-1]
    for kind, target in _MOST_PLAN_SECONDS.items():
        seconds = median(largest[f"{kind}_seconds"])
        is_full = largest["split_tensors"] == FULL_SPLIT
        judged = [_show(target), verdict(seconds < target)] if is_full else ["", ""]
        yield [f"plan: {kind}", _show(seconds), "", "", *judged]
    large, small = (median(size["first_seconds"]) for size in (largest, smallest))
    growth = largest["split_tensors"] / smallest["split_tensors"]
    name = f"plan: first, against 1/{growth:.2g} of the tensors"
    yield [name, _show(large), _show(small), f"{large / small:.2f}", f"about {growth:.2g}", ""]


def _say_step(shape: str, result: dict[str, Any], style: Style) -> None:
    place = "in memory" if result["checkpoint_in_ram"] else "on disk"
    size = format_bytes(result["nbytes"])
    checkpoint = f", with the checkpoint {place}" if "checkpoint" in result["seconds"] else ""
    style.detail("")
    style.line(f"{shape}: {result['tensors']:,} tensors, {size}{checkpoint}")
    _say_fallbacks(result, style)
    moved = result["first_loopback_bytes"].get("tcp")
    wire = f"; bytes on the wire {moved / result['kept_bytes']:.3f}" if moved else ""
    style.line(f"  first step: {_list(result['first_seconds'])}{wire}")
    for transport, steps in result["stages"].items():
        for side in ("trainer", "reader"):
            stages = _medians([step[side] for step in steps])
            style.detail(f"  {transport}, {side}: {_list(stages)}")


def _say_slices(result: dict[str, Any], style: Style) -> None:
    size = format_bytes(result["nbytes"])
    style.detail("")
    style.line(f"columns: {size} in runs of {result['run_bytes']:,} bytes")
    _say_fallbacks(result, style)
    for case, pulls in result["stages"].items():
        style.detail(f"  {case}: {_list(_medians(pulls))}")


def _plan_details(size: dict[str, Any]) -> str:
    return (
        f"plan of {size['split_tensors']:,} split and {size['whole_tensors']:,} whole: "
        f"first {_show(median(size['first_seconds']))} ({_list(_medians(size['first_stages']))}), "
        f"cached {_show(median(size['cached_seconds']))}"
    )


def _medians(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    stages = dict.fromkeys(stage for run in runs for stage in run)
    return {stage: median(run.get(stage, 0) for run in runs) for stage in stages}


def _list(seconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {_show(each)}" for name, each in seconds.items())


def _show(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
