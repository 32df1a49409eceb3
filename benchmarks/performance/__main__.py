"""Runs the benchmarks, and writes each one's tables into the page as soon as it ends.

One that fails keeps its earlier tables, and the others go on.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.performance.catalog import BENCHMARKS
from benchmarks.performance.machine import machine
from benchmarks.performance.splice import Unfit, place_of, spliced

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/performance.md"

_ONLY_LOOPBACK = ["unshare", "-rn", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
_CLEAN_UP_SECONDS = 15


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.performance", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="see --list (default: all)")
    add("--list", action="store_true", help="show each one's minutes and command, and run none")
    add("--page", type=Path, default=PAGE, help="(default: docs/performance.md)")
    add("--tiny", action="store_true", help="only try them out, into a copy that --page names")
    add("--patience", type=float, default=3, help="stop one at this many times its minutes (3)")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if name not in BENCHMARKS]:
        parser.error(f"there is no {unknown[0]!r}: choose among {', '.join(BENCHMARKS)}")
    if options.tiny and options.page.resolve() == PAGE.resolve():
        parser.error("--tiny gives no figures worth keeping: name a copy of the page with --page")
    options.names = list(dict.fromkeys(options.names or BENCHMARKS))
    try:
        for name in options.names:
            place_of(options.page.read_text(), name)
    except (OSError, Unfit) as error:
        parser.error(str(error))
    return options


def _command(benchmark, tiny):
    flags = f"{benchmark.flags} {benchmark.tiny if tiny else ''}".split()
    return ["-m", f"benchmarks.{benchmark.module}", *flags]


def _output_of(command, seconds, scratch):
    """It goes through a file, for a process that a crash left behind would keep a pipe open."""
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    with (scratch / "output").open("w+") as file:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, cwd=ROOT, env=env, process_group=0
        )
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise Unfit(f"It was stopped after {seconds:.0f} s: raise --patience") from None
        finally:
            _stop(process)
            file.seek(0)
            print(output := file.read(), flush=True)
    if status:
        raise Unfit(f"It ended with status {status}")
    return output


def _stop(process):
    process.send_signal(signal.SIGINT)  # So that it ends its servers and removes its files.
    with suppress(subprocess.TimeoutExpired):
        process.wait(_CLEAN_UP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _regenerate(name, options, scratch):
    """Returns the lines that say that a target was missed."""
    benchmark, page = BENCHMARKS[name], options.page
    shown = _command(benchmark, options.tiny)
    command = [*_ONLY_LOOPBACK * (not benchmark.makes_networks), sys.executable, *shown]
    command += ["--plot", str(scratch / benchmark.plot)] * bool(benchmark.plot)
    output = _output_of(command, 60 * benchmark.minutes * options.patience, scratch)
    footnote = f"`python {' '.join(shown)}`, on {machine()}."
    page.write_text(spliced(page.read_text(), name, output, footnote))
    if benchmark.plot:
        shutil.copyfile(scratch / benchmark.plot, page.parent / benchmark.plot)
    return [line for line in output.splitlines() if "missed**" in line]


def main(arguments=None):
    options = _options(arguments)
    if options.list:
        for name in options.names:
            command = " ".join(_command(benchmark := BENCHMARKS[name], options.tiny))
            print(f"{name:<12}{benchmark.minutes:4.1f} min  python {command}")
        print(f"{'':<12}{sum(BENCHMARKS[name].minutes for name in options.names):4.1f} min")
        return 0
    summary, failed = [], []
    for name in options.names:
        print(f"== {name}", flush=True)
        began = time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as scratch:
                misses = _regenerate(name, options, Path(scratch))
            outcome = f"written, with {len(misses)} missed"
        except Unfit as error:
            misses, outcome = [], f"FAILED, and its place in the page is as it was. {error}"
            failed.append(name)
        print(line := f"{name} ({time.monotonic() - began:.0f} s): {outcome}", flush=True)
        summary += [line, *(f"  {miss}" for miss in misses)]
    print("== In all", *summary, sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
