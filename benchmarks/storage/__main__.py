"""Times `load` from MinIO and from a cold disk, and counts the origin's bytes. Needs root."""

import argparse
import json
import os
import platform
import shutil
import signal
import sys
from pathlib import Path

from benchmarks.storage import origin, race, sharing
from benchmarks.storage.rig import build_rig
from benchmarks.storage.table import say_results
from benchmarks.swarm import kernel
from benchmarks.swarm.lab import Failed
from benchmarks.swarm.nursery import ROOT
from weightwire.cli.output import note
from weightwire.settings import parse_size

# Each part, and the size of its model.
_PARTS = {
    "fleet": (sharing.fleet, 256 << 20),
    "hosts": (sharing.hosts, 256 << 20),
    "load": (race.load, 2_060_000_000),
    "tp": (sharing.tp, 1_000_000_000),
    "memory": (sharing.memory, 1_000_000_000),
}


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.storage", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=_PARTS, help="may be repeated (default: all)")
    add("--rounds", type=int, default=3, help="(default: 3)")
    add(
        "--size",
        type=parse_size,
        help=f"of the model, which `memory` also takes {sharing.LARGER} times (default: by part)",
    )
    add("--json", type=Path, metavar="FILE", help="save every round here")
    add("--folder", type=Path, default="/var/tmp", help="on a disk with 20 GB free (/var/tmp)")
    add("--minio", default=str(ROOT / ".services/bin/minio"), metavar="PROGRAM")
    add(
        "--loaders",
        default=str(ROOT / ".venv-loaders/bin/python"),
        metavar="PYTHON",
        help="a Python that has requirements-bench.txt",
    )
    return parser


def _find(program, remedy):
    if not (path := shutil.which(program)):
        sys.exit(f"There is no program {program!r}: {remedy}")
    return os.path.abspath(path)


def _measure(rig, parts, options):
    results = {
        "cores": len(os.sched_getaffinity(0)),
        "kernel": platform.release(),
        "rounds": options.rounds,
        "parts": {},
        "failed": {},
    }

    def save():
        if options.json:
            options.json.write_text(json.dumps(results, indent=1) + "\n")

    for part in parts:
        (run, size), trials = _PARTS[part], results["parts"].setdefault(part, {})
        try:
            for trial, record in run(rig, options.size or size, options.rounds):
                note(f"{part}, {trial}: {record['seconds']:.2f} s")
                trials.setdefault(trial, []).append(record)
                save()
        except Failed as error:
            note(f"{part}: FAILED: {error}")
            results["failed"][part] = str(error)
            save()
    return results


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.rounds < 1 or (options.size is not None and options.size < 1 << 20):
        parser.error("--rounds must be at least 1, and --size at least 1MiB")
    for folder in (options.folder, options.json and options.json.parent):
        if folder and not folder.is_dir():
            parser.error(f"there is no folder {str(folder)!r}")
    parts = [part for part in _PARTS if part in (options.only or _PARTS)]
    for program in ("ip", "tc"):
        _find(program, "on Debian, apt-get install iproute2")
    minio = _find(options.minio, "run `make bench-storage`, or pass --minio")
    if "load" in parts:
        _find(options.loaders, "run `make bench-storage`, or pass --loaders")
    try:
        kernel.leave_the_machines_network()
    except PermissionError as error:
        sys.exit(f"Making network namespaces needs root ({error.strerror})")
    origin.use_only_this_origin()
    with build_rig(options.folder.absolute(), minio, options.loaders) as rig:
        results = _measure(rig, parts, options)
    say_results(results)
    return 1 if results["failed"] else 0


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # Remove the files, as after Ctrl-C.
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except Failed as error:
        sys.exit(f"FAILED: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
