"""Runs jobs of ten times the usual size, and fails if a cost grows clearly faster than its job."""

import argparse
import sys
from contextlib import closing

from benchmarks.large.jobs import JOBS, Cost, Fleet
from benchmarks.swarm.lab import Failed
from benchmarks.swarm.nursery import Nursery
from weightwire.cli.output import note, say
from weightwire.telemetry import format_bytes

# A cost that is quadratic grows ten times as fast as the job. Caches and noise stay below this.
_MOST_PER_UNIT = 2
_TOO_SMALL_TO_JUDGE = Cost(0.25, 0.25, 16 << 20)
_SHOWN = ("{:.2f} s".format, "{:.2f} s".format, format_bytes)


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    add = parser.add_argument
    add("--job", action="append", choices=JOBS, help="may be repeated (default: all)")
    add("--scale", type=float, default=1, help="of every size (default: 1, which needs 12 GB)")
    return parser


def _measure(nursery, job, size):
    with Fleet(nursery) as fleet:
        job.run(fleet, size)
    shown = (show(figure) for show, figure in zip(_SHOWN, fleet.cost, strict=True))
    note(f"{job.show(size)}: {', '.join(shown)}")
    return fleet.cost


def _cell(show, tenth, whole, floor, growth):
    """And whether it is too steep."""
    text = f"{show(tenth)}, {show(whole)} ({whole / (tenth or 1):.1f})"
    is_steep = whole > max(_MOST_PER_UNIT * growth * tenth, floor)
    return f"**{text}, too steep**" if is_steep else text, is_steep


def main():
    parser = _parser()
    options = parser.parse_args()
    if not 0.01 <= options.scale <= 100:
        parser.error("--scale must be from 0.01 to 100")
    rows, steep = [], []
    with closing(Nursery("benchmarks.large.ends")) as nursery:
        for name in options.job or JOBS:
            job = JOBS[name]
            size = max(round(job.size * options.scale), job.least)
            costs = [_measure(nursery, job, each) for each in (size // 10, size)]
            growth = size / (size // 10)
            columns = zip(_SHOWN, *costs, _TOO_SMALL_TO_JUDGE, strict=True)
            cells, verdicts = zip(*(_cell(*column, growth) for column in columns), strict=True)
            rows.append((job.show(size), f"{growth:.1f}", *cells))
            steep += [name] * any(verdicts)
    say("Each cell has the cost of a tenth of the job, that of the whole, and their ratio.")
    say("")
    head = "Job", "Its ratio", "Time", "CPU time", "Peak extra memory"
    for cells in (head, ["---"] * len(head), *rows):
        say(f"| {' | '.join(cells)} |")
    if steep:
        sys.exit(f"A cost grew over {_MOST_PER_UNIT} times as fast as its job: {', '.join(steep)}")


if __name__ == "__main__":
    try:
        main()
    except Failed as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
