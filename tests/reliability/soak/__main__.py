"""Runs a fleet under random faults, and fails if it breaks a promise.

The seed fixes the weights, the order of the faults and each process's dice, but not the timing.
"""

import argparse
import os
import signal
import sys

from tests.reliability.soak.bugs import BUGS
from tests.reliability.soak.faults import DECK
from tests.reliability.soak.growth import ALLOWED
from tests.reliability.soak.history import SLACK
from tests.reliability.soak.run import Goal, soak

_PULLS_TO_LEAK, _PULLS_TO_CATCH = 120, 3000


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--pulls", type=int, default=10_000, help="that must succeed")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seconds", type=float, help="stop then, whatever the counts")
    parser.add_argument("--planted", action="store_true", help="pass if each planted bug is caught")
    arguments = parser.parse_args()
    for name in [name for name in os.environ if name.startswith(("WEIGHTWIRE_", "MX_", "MODEL_E"))]:
        del os.environ[name]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Paused processes need ending.
    if arguments.planted:
        return _catch_bugs(arguments.seed)
    result = soak(arguments.seed, Goal(arguments.pulls, arguments.faults, arguments.seconds))
    _print_counts(arguments.seed, result)
    for violation in result.violations:
        print("\nThe soak found", violation, *getattr(violation, "__notes__", ()), file=sys.stderr)
    return bool(result.violations)


def _catch_bugs(seed):
    print(
        "| Planted bug | Must be caught as | Caught as | Pulls | Seconds |\n|---|---|---|--:|--:|"
    )
    leaks, missed = {check for check, _ in ALLOWED.values()}, False
    for name, bug in BUGS.items():
        goal = Goal(_PULLS_TO_LEAK if bug.check in leaks else _PULLS_TO_CATCH, 0)
        result = soak(seed, goal, bug.faults, name)
        caught = sorted({violation.check for violation in result.violations})
        missed |= bug.check not in caught
        pulls, verdict = result.history.counts["pulls"], ", ".join(caught) or "**nothing**"
        _print_row(name, bug.check, verdict, pulls, f"{result.seconds:.0f}")
    return missed


def _print_counts(seed, result):
    counts, faults = result.history.counts, result.history.faults

    def several(*names):
        return " / ".join(f"{counts[name]:,}" for name in names)

    print(f"| Seed {seed}, {result.seconds:.0f} s | Count |\n|---|--:|")
    _print_row("Violations", len(result.violations))
    _print_row("Versions published", several("versions"))
    _print_row("Pulls that succeeded, with every byte compared", several("succeeded"))
    _print_row(
        "Plain / staged / streams / fetches", several("plain", "staged", "streams", "fetches")
    )
    _print_row(
        "Using tcp / local / storage / deltas", several("tcp", "local", "storage", "by delta")
    )
    _print_row("Pulls that failed, without live sources", several("failed"))
    share = counts["had live sources"] / max(counts["pulls"], 1)
    _print_row("Pulls that had to succeed", f"{several('had live sources')} ({share:.1%})")
    _print_row("Calls held to a deadline", several("calls"))
    _print_row(
        f"Longest overrun, of {SLACK:g} s allowed", f"{result.history.longest_overrun:.2f} s"
    )
    _print_row("Seconds discounted, as the machine was too busy", f"{counts['starved']:.0f}")
    for what, most in result.growth.items():
        _print_row(f"Most growth in {what}, of {ALLOWED[what][1]:,} allowed", f"{most:,}")
    print("\n| Fault | Count | Met a pull in flight |\n|---|--:|--:|")
    for kind in [*DECK, "all"]:
        some = [fault for fault in faults if kind in (fault.kind, "all")]
        met = sum(fault.met_a_pull for fault in some)
        _print_row(kind[0].upper() + kind[1:], f"{len(some):,}", f"{met:,}")


def _print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())
