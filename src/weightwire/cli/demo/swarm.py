"""The demo's second half: several replicas fill at once, and one is killed on the way."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text

from weightwire.cli.demo.replicas import FILL_SECONDS
from weightwire.cli.worker import Worker
from weightwire.telemetry import format_bytes

REPLICA = "weightwire.cli.demo.replicas:Replica"

_NAMES = [f"replica {number}" for number in range(1, 5)]
_VICTIM = _NAMES[1]
_KILL_AT = 0.4
_POLL_SECONDS = 0.05
_LINE_SECONDS = 0.5
_BAR_CELLS = 30


def run_swarm(server: str, held: dict[str, Any], tell: Callable[[str], None]) -> dict[str, Any]:
    """Returns each replica's report, or `None` for the one that was killed."""
    with ExitStack() as stack:
        replicas = {name: stack.enter_context(Worker(REPLICA)) for name in _NAMES}
        for name, replica in replicas.items():
            replica.begin("get_ready", server, name, held["nbytes"])
        for replica in replicas.values():
            replica.result()
        tell(
            f"Now {len(replicas)} more replicas start together, over TCP. Every upload is limited "
            f"to {format_bytes(held['nbytes'] / FILL_SECONDS)}/s: one copy in {FILL_SECONDS} s."
        )
        began = time.monotonic()
        for replica in replicas.values():
            replica.call("start_filling", held["model"], held["version"])
            time.sleep(_POLL_SECONDS)  # So that they line up in the order of their names.
        reports = _watch(replicas, held["nbytes"], tell)
        tell(f"All but the one killed were full after {time.monotonic() - began:.1f} s:")
        for name, report in reports.items():
            if report is not None:
                parts = (f"{format_bytes(s['nbytes'])} from {s['name']}" for s in report["sources"])
                tell(f"  {name} read {', '.join(parts)}")
        return reports


def _watch(replicas: dict[str, Worker], nbytes: int, tell: Callable[[str], None]) -> dict[str, Any]:
    shares, reports = dict.fromkeys(replicas, 0.0), dict.fromkeys(replicas)
    alive, told_at = dict(replicas), time.monotonic()
    with ExitStack() as stack:
        screen = None
        if sys.stderr.isatty():
            screen = stack.enter_context(Live(console=Console(stderr=True), auto_refresh=False))
        while any(reports[name] is None for name in alive):
            time.sleep(_POLL_SECONDS)
            for name, replica in alive.items():
                done, reports[name] = replica.call("progress")
                shares[name] = done / nbytes
            if _VICTIM in alive and shares[_VICTIM] >= _KILL_AT:
                alive.pop(_VICTIM).process.kill()
                reports[_VICTIM] = None
                tell(f"  Killed {_VICTIM} at {shares[_VICTIM]:.0%}.")
            states = {name: f"{shares[name]:4.0%}" if name in alive else "dead" for name in shares}
            if screen is not None:
                rows = (f"  {n} {_bar(shares[n])} {state}" for n, state in states.items())
                screen.update(Text("\n".join(rows)), refresh=True)
            elif time.monotonic() - told_at >= _LINE_SECONDS:
                told_at = time.monotonic()
                tell("".join(f"  {name} {state}" for name, state in states.items()))
    return reports


def _bar(share: float) -> str:
    return ("━" * round(share * _BAR_CELLS)).ljust(_BAR_CELLS)
