"""The `pull` suite's results, each beside the baseline and the target that it is judged by."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from weightwire.cli.bench.pull_targets import COMPARISONS
from weightwire.cli.bench.registration import FULL_TENSORS
from weightwire.cli.bench.style import PLAIN, Style, verdict
from weightwire.telemetry import format_bytes

_REGISTERING = [
    ("registering", "one by one", 10),
    ("registering", "one call", None),
    ("registering, with memory_of", "one by one", None),
]


def say_results(results: dict[str, Any], style: Style = PLAIN) -> None:
    for shape, result in results["shapes"].items():
        style.title(
            f"{shape}: {result['tensors']:,} tensors, {format_bytes(result['nbytes'])}{_on(result)}"
        )
        if result["seconds"]:
            style.table(_ratios(shape, result))
        for line in (*_fallbacks(result), *_times(result, "hosts" in results), *_memory(result)):
            style.line(line)
        style.line("")
    if (result := results.get("registering")) and result["seconds"]:
        count, allocations = result["tensors"], result["allocations"]
        style.title(f"registering {count:,} tensors in {allocations} allocations")
        style.table(_registering(result))
        style.line("")
    if seconds := results.get("help_seconds"):
        target = f"target: under 0.5 s, {verdict(seconds < 0.5)}"
        style.line(f"weightwire --help: {seconds:.2f} s ({target})")


def _on(result: dict[str, Any]) -> str:
    source, place = result["sender_device"], result["device"]
    return f", in {place}" if source == place else f", from {source} to {place}"


def _medians(result: dict[str, Any]) -> dict[str, float]:
    first = result["first_seconds"]  # A time limit may have left nothing else, which a note says.
    return {name: median(times or [first[name]]) for name, times in result["seconds"].items()}


def _judged(ratio: float, target: float | None) -> list[str]:
    judged = ["", ""] if target is None else [f"{target:g}", verdict(ratio >= target)]
    return [f"{ratio:.2f}", *judged]


def _ratios(shape: str, result: dict[str, Any]) -> list[list[str]]:
    rate = {name: result["nbytes"] / seconds / 1e9 for name, seconds in _medians(result).items()}

    def cells(name: str) -> list[str]:
        digits = 2 if rate[name] >= 0.1 else 4
        return [name + "*" * (name in result["fallbacks"]), f"{rate[name]:.{digits}f}"]

    rows, alone = [["PATH", "GB/s", "AGAINST", "GB/s", "RATIO", "TARGET", ""]], dict(rate)
    for case, baseline, targets in COMPARISONS:
        if case in rate and baseline in rate:
            target = targets[shape == "moe"] if targets else None
            ratio = rate[case] / rate[baseline]
            rows.append([*cells(case), *cells(baseline), *_judged(ratio, target)])
            alone.pop(case, None)
            alone.pop(baseline, None)
    return rows + [[*cells(name), "", "", "", "", ""] for name in alone]


def _fallbacks(result: dict[str, Any]) -> Iterator[str]:
    for name, fallbacks in result["fallbacks"].items():
        yield f"* {name}: {'; '.join(fallbacks)}"


def _times(result: dict[str, Any], between_hosts: bool) -> Iterator[str]:
    for source, (first, *later) in result["publish_seconds"].items():
        usual = median(later or [first])
        yield f"publish from the {source}: {usual:.3f} s, the first {first:.3f} s"
    firsts = result["first_seconds"]
    if pulls := [f"{name} {firsts[name]:.2f} s" for name in result["stages"] if name in firsts]:
        yield "first move: " + "; ".join(pulls)
    if seconds := result.get("small_pull_seconds"):
        target = "" if between_hosts else f" (target: under 20 ms, {verdict(seconds < 0.02)})"
        yield f"a 1 MB pull: {1000 * seconds:.1f} ms{target}"
    if idle := result.get("idle"):
        share = idle["share_of_a_core"]
        yield (
            f"an idle holder that has served over {idle['served']}: "
            f"{share:.2%} of a core (target: under 1%, {verdict(share < 0.01)})"
        )


def _memory(result: dict[str, Any]) -> Iterator[str]:
    host, device = (result["peak_extra_bytes"][place] for place in ("host", "device"))
    if host:
        yield "peak extra host memory in sender and receiver: " + "; ".join(
            f"{name} {' and '.join(map(format_bytes, sides.values()))}"
            for name, sides in host.items()
        )
    if device:
        peak, name = max((max(sides.values()), name) for name, sides in device.items())
        limit = result["buffer_bytes"]
        yield (
            f"peak extra device memory in one process: {format_bytes(peak)}, for {name} "
            f"(target: within {format_bytes(limit)}, {verdict(peak <= limit)})"
        )
    if (outside := result.get("outside_torch")) is not None:
        yield f"device memory of both outside torch, kernels included: {format_bytes(outside)}"


def _registering(result: dict[str, Any]) -> list[list[str]]:
    ms = {name: 1000 * seconds for name, seconds in _medians(result).items()}
    rows = [["PATH", "ms", "AGAINST", "ms", "RATIO", "TARGET", ""]]
    for case, baseline, target in _REGISTERING:
        if case in ms and baseline in ms:
            is_full = result["tensors"] >= FULL_TENSORS
            judged = _judged(ms[baseline] / ms[case], target if is_full else None)
            rows.append([case, f"{ms[case]:.1f}", baseline, f"{ms[baseline]:.1f}", *judged])
    shown = {name for row in rows for name in row}
    return rows + [[name, f"{ms[name]:.1f}", *[""] * 5] for name in ms if name not in shown]
