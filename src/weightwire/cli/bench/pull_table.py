"""The `pull` suite's results, each beside the baseline and the target that it is judged by."""

from statistics import median
from typing import Any

from weightwire.cli.output import say, say_table
from weightwire.telemetry import format_bytes

# A case, its baseline, and the least ratio of their rates for (dense, MoE).
_TARGETS: list[tuple[str, str, tuple[float, float] | None]] = [
    ("local", "memcpy", (0.75, 0.55)),
    ("local", "ModelExpress", (1.3, 3)),
    ("tcp", "raw socket", (0.85, 0.85)),
    ("tcp", "4 raw sockets", None),
    ("tcp", "ModelExpress over TCP", (2, 2)),
    ("nixl", "bare NIXL", (0.7, 0.7)),
    ("nixl", "ModelExpress", (1, 2)),
    ("tcp, busy sender", "tcp", (0.5, 0.5)),
    ("load", "safetensors", (1.3, 1.3)),
    ("load", "bare preadv", None),
]


def say_results(results: dict[str, Any]) -> None:
    for shape, result in results["shapes"].items():
        say(f"{shape}: {result['tensors']:,} tensors, {format_bytes(result['nbytes'])}")
        say_table(_ratios(shape, result))
        for line in _other_figures(result):
            say(line)
        say("")
    say(f"weightwire --help: {results['help_seconds']:.2f} s (target: under 0.5 s)")


def _ratios(shape: str, result: dict[str, Any]) -> list[list[str]]:
    rate = {
        name: result["nbytes"] / median(times) / 1e9 for name, times in result["seconds"].items()
    }
    rows = [["PATH", "GB/s", "AGAINST", "GB/s", "RATIO", "TARGET", ""]]
    for case, baseline, targets in _TARGETS:
        if case in rate and baseline in rate:
            ratio, verdict = rate[case] / rate[baseline], ["", ""]
            if targets is not None:
                target = targets[shape == "moe"]
                verdict = [f"{target:g}", "met" if ratio >= target else "MISSED"]
            rows.append(
                [
                    case,
                    f"{rate[case]:.2f}",
                    baseline,
                    f"{rate[baseline]:.2f}",
                    f"{ratio:.2f}",
                    *verdict,
                ]
            )
    return rows


def _other_figures(result: dict[str, Any]) -> list[str]:
    first, peaks = result["first_seconds"], result["peak_extra_bytes"]
    memory = (
        f"{name} {format_bytes(peaks['sender'][name])} and {format_bytes(received)}"
        for name, received in peaks["receiver"].items()
    )
    return [
        f"publish: {result['publish_seconds']:.3f} s, "
        f"the first {result['first_publish_seconds']:.3f} s",
        "first pull: " + ", ".join(f"{name} {first[name]:.2f} s" for name in peaks["receiver"]),
        "peak extra memory in sender and receiver: " + ", ".join(memory),
        f"a 1 MB pull: {1000 * result['small_pull_seconds']:.1f} ms (target: under 20 ms)",
        f"an idle holder: {result['idle_share_of_a_core']:.2%} of a core (target: under 1%)",
    ]
