"""Fuzzes every parser with atheris, and prints a table. Any outcome but a refusal is a fault."""

import argparse
import importlib
import io
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import atheris

from tests.reliability.fuzz import guards
from tests.reliability.fuzz.base import TARGETS
from tests.reliability.fuzz.run import Budget, Result, Run, parts_of

MODULES = ("layouts", "peers", "directories", "checkpoints", "archives", "caches", "remotes")
MODULES += ("hosts", "settings", "engines")
PLANTED = Budget(seed=1, runs=250)


def main() -> int:
    parser = argparse.ArgumentParser(prog="make fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, default=10, help="for each target (default: 10)")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(2**31) + 1)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--runs", type=int, help="in place of --seconds: the seed's own inputs")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="one input, for one target")
    options = parser.parse_args()

    targets, bugs = _load(is_guided=not (options.runs or options.replay))
    if unknown := set(options.targets) - targets.keys():
        parser.error(f"there is no target {min(unknown)!r}, only {', '.join(targets)}")
    chosen = {name: targets[name] for name in options.targets or targets}
    # Many targets write files, and flush them.
    root = Path(
        tempfile.mkdtemp("", "fuzz-", "/dev/shm" if os.access("/dev/shm", os.W_OK) else None)
    )
    if options.replay:
        return _replay(chosen[options.targets[0]], options.replay.read_bytes(), root)
    budget = Budget(options.seed, 0 if options.runs else options.seconds, options.runs or 0)
    results = dict(_run_all(chosen, budget, root, options.jobs))
    caught = dict(_run_all({} if options.targets else bugs, PLANTED, root, options.jobs))

    columns = ["Inputs", "Accepted", *([] if options.runs else ["Edges from seeds", "Edges"])]
    print(f"| Target | {' | '.join(columns)} | Faults |\n|---|{'--:|' * (len(columns) + 1)}")
    for name in chosen:
        figures = (*results[name][: len(columns)], len(results[name].faults))
        print(f"| {name} | {' | '.join(f'{figure:,}' for figure in figures)} |")
    inputs = sum(result.inputs for result in results.values())
    faults = [fault for result in results.values() for fault in result.faults]
    print(f"\nSeed {budget.seed}: {inputs:,} inputs, and {len(faults)} faults.")
    missed = [name for name, got in caught.items() if bugs[name].sign not in "".join(got.faults)]
    if caught:
        print(f"Planted bugs: {len(caught) - len(missed)} of {len(caught)} were found.")
    for text in (*faults, *(f"The planted bug {name} was missed." for name in missed)):
        print(f"\n{text}", file=sys.stderr)
    if not (faults or missed):
        shutil.rmtree(root)
    return int(bool(faults or missed))


def _load(*, is_guided: bool) -> tuple[dict, dict]:
    """Once for all targets, since instrumenting takes seconds."""
    importlib.import_module("torch")
    instrumenting = atheris.instrument_imports(["weightwire"]) if is_guided else nullcontext()
    with redirect_stderr(io.StringIO()), instrumenting:
        for name in MODULES:
            importlib.import_module(f"{__package__}.targets.{name}")
    from tests.reliability.fuzz.planted import BUGS

    return TARGETS, BUGS


def _run_all(
    makers: Mapping[str, Callable], budget: Budget, root: Path, jobs: int
) -> Iterator[tuple[str, Result]]:
    waiting, running = list(makers), {}
    while waiting or running:
        while waiting and len(running) < jobs:
            run = Run(makers[name := waiting.pop(0)], budget, root / name)
            running[run.pid] = name, run
        pid, status = os.wait()
        name, run = running.pop(pid)
        yield name, run.result(status)


def _replay(make: Callable, data: bytes, root: Path) -> int:
    os.chdir(root)
    try:
        target = make()
        guards.confine(str(root))
        with guards.capped():
            target.check(*parts_of(data, target))
    finally:
        shutil.rmtree(root)
    return 0


if __name__ == "__main__":
    sys.exit(main())
