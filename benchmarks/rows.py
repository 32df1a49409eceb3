"""Results in Markdown. The usual row has a figure, its baseline, their ratio and a target."""

from statistics import median

from weightwire.cli.bench.style import MISSED, Style
from weightwire.cli.output import say
from weightwire.telemetry import format_bytes

MOST, LEAST = "At most", "At least"


def median_of(records, key="seconds"):
    return median(record[key] for record in records)


def marked(text, is_met):
    return text if is_met else f"**{text}, missed**"


def judged(ratio, sense=None, target=None, digits=2):
    is_met = not sense or (ratio <= target if sense == MOST else ratio >= target)
    return marked(f"{ratio:.{digits}f}", is_met)


def row(measure, figure, baseline, ratio, sense=None, target=None, digits=2):
    shown = judged(ratio, sense, target, digits)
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
    say_table(["Measure", "weightwire", "Baseline", "Ratio", "Target"], rows)


def say_table(head, rows):
    say("")
    say(f"| {' | '.join(head)} |")
    say("|---" * len(head) + "|")
    for cells in rows:
        say(f"| {' | '.join(cells)} |")
    say("")


def _say_bench_table(rows):
    """Its last column has the verdicts, and a ratio or else the first figure is what is judged."""
    (*head, _), *rows = rows
    names = [name.capitalize() if name.isupper() else name for name in head]
    names = [name.lower() if name == "Weightwire" else name for name in names]
    ratio, shown = head.index("RATIO"), []
    for *cells, verdict in rows:
        cells = [cell.replace("*", r"\*") for cell in cells]
        place = ratio if cells[ratio] else 1
        cells[place] = marked(cells[place], verdict != MISSED)
        shown.append(cells)
    say_table(names, shown)


def _say_bench_line(text):
    words = text.lstrip().replace("*", r"\*").replace(MISSED, "**missed**")
    say(f"{' ' * (len(text) - len(text.lstrip()))}- {words}" if words else "")


MARKDOWN = Style(
    lambda title: say(f"**{title}**"), _say_bench_table, _say_bench_line, lambda _: None
)
"""For the results of `weightwire bench`."""
