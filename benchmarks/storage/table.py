"""The results in Markdown, each ratio beside its target."""

from itertools import product
from statistics import median

from benchmarks.rows import LEAST, MOST, bytes_row, median_of, say_rows, time_row
from benchmarks.storage import race, sharing
from benchmarks.storage.rig import ORIGIN
from weightwire.cli.output import say
from weightwire.telemetry import format_bytes

_FULL = 0.9


def _origin_row(measure, records, *target, baseline=None):
    sent = median(record["hosts"][ORIGIN.name]["sent"] for record in records)
    return bytes_row(measure, sent, baseline or records[0]["nbytes"], *target)


def _fleet(trials):
    alone, together, who = trials["alone"], trials["together"], f"{sharing.FLEET} replicas"
    yield _origin_row("One replica: origin bytes, against the model", alone)
    yield _origin_row(f"{who}: origin bytes, against the model", together, MOST, 1.05)
    yield time_row(f"{who}: time, against one", together, alone, MOST, 1.3)


def _hosts(trials):
    alone, together, who = trials["alone"], trials["together"], f"{sharing.HOSTS} throttled hosts"
    yield time_row(f"{who}: rate, against one", together, alone, LEAST, 3)
    yield _origin_row(f"{who}: origin bytes, against the model", together)


def _quickest(trials, source, name):
    """The trial with this loader's best settings."""
    own = (trial for trial in trials if trial.startswith(f"{source}, {name}, "))
    return min(own, key=lambda trial: median_of(trials[trial]))


def _load(trials):
    for source in (race.S3, race.DISK):
        ours = trials[f"{source}, {race.WEIGHTWIRE}"]
        theirs = {name: trials[_quickest(trials, source, name)] for name in race.KINDS}
        about = f"{format_bytes(ours[0]['nbytes'])} from {source}: rate, against"
        best, *others = sorted(theirs, key=lambda name: median_of(theirs[name]))
        yield time_row(f"{about} {best}, the best", ours, theirs[best], LEAST, 1)
        for name in others:
            yield time_row(f"{about} {name}", ours, theirs[name])


def _tp(trials):
    alone, who = trials["alone"], f"TP={sharing.RANKS}"
    measure = f"{who}, all ranks: origin bytes, against the model"
    yield _origin_row(measure, trials["together"], MOST, 1.1)
    measure = f"{who}, one rank alone: origin bytes, against its own"
    yield _origin_row(measure, alone, baseline=alone[0]["wanted"][0])


def _memory(trials):
    for records in trials.values():
        ranks, size = len(records[0]["readers"]), format_bytes(records[0]["nbytes"])
        who = "one reader" if ranks == 1 else f"worst rank of TP={ranks}"
        peak = median(max(one["extra_memory"] for one in record["readers"]) for record in records)
        measure = f"{size}, {who}: peak extra memory, against `buffer_bytes`"
        yield bytes_row(measure, peak, sharing.BUFFER_BYTES, MOST, 1)


_ROWS = {"fleet": _fleet, "hosts": _hosts, "load": _load, "tp": _tp, "memory": _memory}


def _remarks(parts):
    if "memory" in parts:
        yield "The larger model of `memory` has only one round."
    if parts.keys() & {"fleet", "hosts", "tp"}:
        yield "Origin bytes are the kernel's count on its link, and include packet headers."
    for part in ("fleet", "hosts"):
        if part in parts:
            busy = median(record["cpu_share"] for record in parts[part]["together"])
            verdict = ", so they may have been the limit" if busy >= _FULL else ""
            yield f"In `{part}` the cores were {busy:.0%} busy{verdict}."
    if trials := parts.get("load"):
        for source, name in product((race.S3, race.DISK), race.KINDS):
            trial = _quickest(trials, source, name)
            version, settings = trials[trial][0]["version"], trial.rpartition(", ")[-1]
            yield f"From {source}, {name} {version} counts with `{settings}`."


def say_results(results):
    failed = results["failed"]
    parts = {part: trials for part, trials in results["parts"].items() if part not in failed}
    say_rows(row for part, trials in parts.items() for row in _ROWS[part](trials))
    say(f"- Each figure is the median of its rounds, of which there were {results['rounds']}.")
    for line in _remarks(parts):
        say(f"- {line}")
    for part, error in failed.items():
        say(f"- **`{part}` FAILED:** {error}")
