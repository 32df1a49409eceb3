"""Measures what holders and bursts of readers cost one coordinator, on each store."""

import argparse
import asyncio
import gc
import resource
import sys

from benchmarks.coordinator.rig import STORES, coordinator_on
from benchmarks.coordinator.table import say_results
from benchmarks.coordinator.trials import measure
from weightwire.cli.output import say_json

_SPARE_FILES = 200


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.coordinator", description=__doc__)
    add, counts = parser.add_argument, {"type": int, "nargs": "*", "metavar": "N"}
    add(
        "--store",
        action="append",
        choices=STORES,
        help="may be repeated (default: all)",
    )
    add("--holders", default=[500, 2000, 5000], help="(default: %(default)s)", **counts)
    add("--readers", default=[1000], help="(default: %(default)s)", **counts)
    add("--seconds", type=float, default=6, help="of heartbeats at each size (default: 6)")
    add("--json", action="store_true", help="print all the results, and no table")
    return parser


def main():
    parser = _parser()
    options = parser.parse_args()
    holders, readers = sorted(set(options.holders)), sorted(set(options.readers))
    if not all(number > 0 for number in (*holders, *readers, options.seconds)):
        parser.error("--holders, --readers and --seconds must be positive")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < (needed := sum(holders[-1:] + readers[-1:]) + _SPARE_FILES):
        sys.exit(f"This needs {needed:,} open files, and the limit is {most:,}: raise `ulimit -Hn`")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.disable()  # These clients stand for thousands of processes, which never pause together.
    results = {}
    for store in options.store or STORES:
        print(f"On {store}:", file=sys.stderr, flush=True)
        with coordinator_on(store) as rig:
            results[store] = asyncio.run(measure(rig, holders, readers, options.seconds))
        gc.collect()
    say_json(results) if options.json else say_results(results)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
