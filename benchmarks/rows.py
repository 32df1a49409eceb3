"""A Markdown table whose rows have a figure, its baseline, their ratio and a target for that."""

from statistics import median

from weightwire.cli.output import say
from weightwire.telemetry import format_bytes

MOST, LEAST = "At most", "At least"


def median_of(records, key="seconds"):
    return median(record[key] for record in records)


def row(measure, figure, baseline, ratio, sense=None, target=None, digits=2):
    shown = f"{ratio:.{digits}f}"
    if sense and not (ratio <= target if sense == MOST else ratio >= target):
        shown = f"**{shown}, missed**"
    return measure, figure, baseline, shown, f"{sense} {target:g}" if sense else ""


def bytes_row(measure, ours, baseline, *target, digits=3):
    shown = format_bytes(ours), format_bytes(baseline)
    return row(measure, *shown, ours / baseline, *target, digits=digits)


def time_row(measure, records, baseline, sense=None, target=None, digits=2):
    """The ratio is of times under a ceiling, and otherwise of rates."""
    ours, theirs = median_of(records), median_of(baseline)
    ratio = ours / theirs if sense == MOST else theirs / ours
    return row(measure, f"{ours:.{digits}f} s", f"{theirs:.{digits}f} s", ratio, sense, target)


def say_rows(rows):
    say("| Measure | weightwire | Baseline | Ratio | Target |")
    say("|---|---|---|---|---|")
    for cells in rows:
        say(f"| {' | '.join(cells)} |")
    say("")
