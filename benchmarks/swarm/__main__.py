"""Times many readers and many sources on shaped links, beside gloo and ModelExpress. Needs root."""

import argparse
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from benchmarks.swarm import kernel
from benchmarks.swarm.cases import (
    CASES,
    FULL_BYTES,
    IPERF,
    MODELEXPRESS,
    SIMULATED,
    SYSTEMS,
    WEIGHTWIRE,
    trials_of,
)
from benchmarks.swarm.nursery import ROOT
from benchmarks.swarm.results import Results
from benchmarks.swarm.run import run, simulate
from benchmarks.swarm.table import say_results
from weightwire.cli.output import say_json
from weightwire.settings import parse_size


def _parser():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.swarm", description=__doc__)
    add = parser.add_argument
    add("--case", action="append", choices=CASES, help="may be repeated (default: all)")
    add("--size", type=parse_size, help="of the model (default: that of --results, or 256MiB)")
    add("--rounds", type=int, default=1, help="(default: 1)")
    add("--limit", type=float, default=240, metavar="SECONDS", help="skip slower baselines (240)")
    add("--json", action="store_true", help="print all the results, and no table")
    add("--results", type=Path, metavar="FILE", help="save here, keeping what is not run again")
    add("--plot", type=Path, metavar="SVG", help="draw the sweep")
    add(
        "--modelexpress",
        default=str(ROOT / ".venv-modelexpress/bin/python"),
        metavar="PYTHON",
        help="a Python that has modelexpress and NIXL",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--system", action="append", choices=SYSTEMS, help="may be repeated (default: all)")
    add("--no-baselines", action="store_true", help="leave out gloo and ModelExpress")
    add("--redraw", action="store_true", help="run nothing, and show --results")
    return parser


def _turns(options):
    names = [WEIGHTWIRE] if options.no_baselines else options.system or SYSTEMS
    if WEIGHTWIRE in names:  # Its target is a share of iperf3 in the same run.
        names = [*names, *IPERF]
    trials = trials_of(options.case or CASES)
    return [(trial, name) for trial in trials for name in trial.systems if name in names]


def _require_programs(turns, modelexpress):
    packages = {"ip": "iproute2", "tc": "iproute2"}
    if any(trial.delay_ms for trial, _ in turns):
        packages |= {"wirefilter": "vde2", "vde_plug": "vde2"}
    if any(name in IPERF for _, name in turns):
        packages["iperf3"] = "iperf3"
    if missing := {name: package for name, package in packages.items() if not shutil.which(name)}:
        sys.exit(
            f"These programs are missing: {', '.join(missing)}. "
            f"On Debian: apt-get install {' '.join(dict.fromkeys(missing.values()))}"
        )
    if any(name == MODELEXPRESS for _, name in turns) and not shutil.which(modelexpress):
        sys.exit(f"There is no Python at {modelexpress!r}: pass --modelexpress or --no-baselines")


def _measure(options, results):
    saved = results.data["size"]
    if saved and options.size and options.size != saved:
        sys.exit(f"--results holds a model of {saved} bytes: drop --size, or name another file")
    results.data["size"] = saved or options.size or FULL_BYTES
    swarms = [swarm for case in options.case or CASES for swarm in SIMULATED.get(case, ())]
    if swarms and WEIGHTWIRE in (options.system or SYSTEMS):
        simulate(results, swarms)
    if not (turns := _turns(options)):
        return True
    _require_programs(turns, options.modelexpress)
    try:
        kernel.leave_the_machines_network()
    except PermissionError as error:
        sys.exit(f"Making network namespaces needs root ({error.strerror})")
    os.environ.pop("WEIGHTWIRE_TOPOLOGY", None)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]  # The lab reaches no proxy.
    return run(turns, results, options.rounds, options.limit, options.modelexpress)


def main():
    parser = _parser()
    options = parser.parse_args()
    if options.rounds < 1 or (options.size is not None and options.size < 1 << 20):
        parser.error("--rounds must be at least 1, and --size at least 1MiB")
    for path in (options.results, options.plot):
        if path and not path.parent.is_dir():
            parser.error(f"there is no folder {str(path.parent)!r}")
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")
    results = Results(options.results)
    if options.redraw and not results.data["trials"]:
        parser.error("--redraw needs --results, naming the file of an earlier run")
    finished = options.redraw or _measure(options, results)
    if options.json:
        say_json(results.data)
    else:
        say_results(results)
    if options.plot:
        from benchmarks.swarm.plot import draw

        draw(results, options.plot)
    return 0 if finished else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
