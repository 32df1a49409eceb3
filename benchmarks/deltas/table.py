"""The results in Markdown, each ratio beside its target."""

from functools import partial

from benchmarks.deltas.trials import MBIT, OURS, SHARES, THEIRS, USUAL_SHARE
from benchmarks.rows import LEAST, MOST, bytes_row, say_rows, time_row
from benchmarks.swarm.lab import BURST_BYTES
from weightwire.cli.output import say
from weightwire.telemetry import format_bytes

_WIRE_TARGETS = dict(zip(SHARES, (0.0085, 0.02, 0.055), strict=True))
_CODEC_TARGETS = {"Encode": 1.5, "Decode and apply": 2}
_USUAL = f"{USUAL_SHARE:.0%} changed"
_LINK = f"{_USUAL}, {MBIT / 1000:g} Gbit/s"

_bytes_row, _time_row = partial(bytes_row, digits=4), partial(time_row, digits=3)


def _wire(trials):
    for share, target in _WIRE_TARGETS.items():
        (record,), about = trials[f"{share:.0%}"], f"{share:.0%} changed"
        ours, nbytes = record["wire_bytes"], record["nbytes"]
        yield _bytes_row(f"{about}: wire bytes, against the model", ours, nbytes, MOST, target)
        yield _bytes_row(f"{about}: wire bytes, against XOR with zstd", ours, record["xor_bytes"])
        yield _bytes_row(f"{about}: link bytes, against the model", record["link_bytes"], nbytes)


def _codec(trials):
    for trial, records in trials.items():
        verb, threads, who = trial.split(", ")
        if who == OURS:
            on = "1 thread" if threads == "1" else f"{threads} threads"
            measure = f"{verb}, {_USUAL}, {on}: rate, against XOR with zstd"
            baseline = trials[f"{verb}, {threads}, {THEIRS}"]
            yield _time_row(measure, records, baseline, LEAST, _CODEC_TARGETS[verb])


def _race(about, against, sense, target, trials):
    ours, theirs = trials[OURS], trials[THEIRS]
    over = " and ".join(sorted({each for record in ours for each in record["transports"]}))
    measure = f"Publish to applied, {about}, over `{over}`: {against}"
    yield _time_row(measure, ours, theirs, sense, target)


_FASTER = "rate, against a whole pull", LEAST, 10
_NO_SLOWER = "time, against `copy=True`", MOST, 1.15
_ROWS = {
    "wire": _wire,
    "codec": _codec,
    "link": partial(_race, _LINK, *_FASTER),
    "resharded": partial(_race, f"{_LINK}, half the columns", *_FASTER),
    "everything": partial(_race, "everything changed, loopback", *_NO_SLOWER),
    "same-host": partial(_race, f"{_USUAL}, same host", *_NO_SLOWER),
}


def say_results(results):
    failed = results["failed"]
    parts = {part: trials for part, trials in results["parts"].items() if part not in failed}
    say_rows(row for part, trials in parts.items() for row in _ROWS[part](trials))
    size, cores = format_bytes(results["size"]), results["cores"]
    say(f"- The model has about {size} of bfloat16, and all processes share {cores} cores.")
    say(f"- Each time is the median of its rounds, of which there were {results['rounds']}.")
    if "wire" in parts:
        say("- Link bytes are the kernel's count, with digests, messages and packet headers.")
    if parts.keys() & {"link", "resharded"}:
        say(f"- After a pause the shaped link sends {format_bytes(BURST_BYTES)} at once.")
    for part, error in failed.items():
        say(f"- **`{part}` FAILED:** {error}")
