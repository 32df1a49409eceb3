"""Sizes and times deltas, beside whole pulls and XOR with zstd. Needs root."""

import argparse
import json
import os
import shutil
import sys
from contextlib import closing
from pathlib import Path

from benchmarks.deltas import trials
from benchmarks.deltas.table import say_results
from benchmarks.swarm import kernel
from benchmarks.swarm.lab import Failed
from benchmarks.swarm.nursery import Nursery
from weightwire.cli.output import note
from weightwire.settings import parse_size

_PARTS = {
    "wire": trials.wire,
    "codec": trials.codec,
    "link": trials.link,
    "resharded": trials.resharded,
    "everything": trials.everything,
    "same-host": trials.same_host,
}


def _options():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deltas", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=_PARTS, help="may be repeated (default: all)")
    add("--rounds", type=int, default=5, help="(default: 5)")
    add("--size", type=parse_size, default="384MiB", help="of the model (default: 384MiB)")
    add("--json", type=Path, metavar="FILE", help="save every round here")
    options = parser.parse_args()
    if options.rounds < 1 or options.size < 1 << 20:
        parser.error("--rounds must be at least 1, and --size at least 1MiB")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {str(options.json.parent)!r}")
    return options


def _measure(nursery, options):
    results = {
        "cores": len(os.sched_getaffinity(0)),
        "size": options.size,
        "rounds": options.rounds,
        "parts": {},
        "failed": {},
    }
    for part in (part for part in _PARTS if part in (options.only or _PARTS)):
        records = results["parts"][part] = {}
        try:
            for trial, record in _PARTS[part](nursery, options.size, options.rounds):
                note(f"{part}, {trial}: {record['seconds']:.3f} s")
                records.setdefault(trial, []).append(record)
        except Failed as error:
            note(f"{part}: FAILED: {error}")
            results["failed"][part] = str(error)
    return results


def main():
    options = _options()
    if not (shutil.which("ip") and shutil.which("tc")):
        sys.exit("It needs `ip` and `tc`: on Debian, apt-get install iproute2")
    try:
        kernel.leave_the_machines_network()
    except PermissionError as error:
        sys.exit(f"Making network namespaces needs root ({error.strerror})")
    for name in [name for name in os.environ if name.startswith("WEIGHTWIRE_")]:
        del os.environ[name]
    with closing(Nursery("benchmarks.deltas.ends")) as nursery:
        results = _measure(nursery, options)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    say_results(results)
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
