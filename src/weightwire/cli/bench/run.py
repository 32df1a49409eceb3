"""Checks the command's flags, runs the chosen suite, and prints its results."""

import dataclasses
import importlib.util
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from weightwire.cli.bench import pull, pull_table
from weightwire.cli.bench.pull_cases import SENDER
from weightwire.cli.bench.rounds import Run
from weightwire.cli.bench.style import PLAIN, Style
from weightwire.cli.bench.sync import suite as sync
from weightwire.cli.bench.sync import table as sync_table
from weightwire.cli.bench.sync.steps import TRAINER
from weightwire.cli.output import note, say_json
from weightwire.cli.pair.follower import follow
from weightwire.cli.pair.hosts import require_device
from weightwire.cli.pair.meeting import checked_address
from weightwire.cli.pair.rig import alone, leading
from weightwire.errors import InvalidInput, TransferFailed
from weightwire.settings import Settings, parse_seconds, parse_size
from weightwire.telemetry import format_bytes

SUITES = ("pull", "sync")
SHAPES = ("dense", "moe")

_ROUNDS = 5
_DEVICE_SECONDS = 420.0  # With the start and the end, under 8 minutes.
_T = TypeVar("_T")


def run_bench(
    shapes: Sequence[str] | None,
    size: str | None,
    rounds: int | None,
    as_json: bool,
    peers: pull.Peers | None = None,
    *,
    suite: str | None = None,
    parts: Sequence[str] | None = None,
    only: str | None = None,
    time_limit: str | None = None,
    device: str = "cpu",
    listen: str | None = None,
    peer: str | None = None,
    insecure: bool | None = None,
    style: Style = PLAIN,
) -> None:
    if sys.platform != "linux" or importlib.util.find_spec("torch") is None:
        raise InvalidInput("`bench` needs Linux and torch: install the `bench` extra")
    if listen is not None and peer is not None:
        raise InvalidInput("Give --listen on one host, and --peer on the other")
    settings = Settings.gather({"insecure": insecure})
    require_device(device)
    if listen is not None:
        address = checked_address("--listen", listen)
        if any((shapes, size, rounds, suite, parts, only, time_limit)):
            note(
                "The command with --peer chooses what is measured, so those flags are ignored here."
            )
        _say(follow(address, "bench", [SENDER, TRAINER], device, settings), as_json, style)
        return

    (suite,) = _chosen("suite", [suite or "pull"], SUITES)
    shapes, nbytes = _chosen("shape", shapes, SHAPES), _parsed("--size", size, parse_size)
    if nbytes and 2 * nbytes > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InvalidInput(
            f"--size {size} does not fit twice in this host's {format_bytes(memory)} of memory: "
            "choose a smaller one"
        )
    pattern = _parsed("--only", only, re.compile) or re.compile("")
    seconds = _parsed("--time-limit", time_limit, parse_seconds)
    if suite == "sync" and (only or seconds):
        raise InvalidInput("--only and --time-limit are for the pull suite: sync has --part")
    if suite == "pull" and parts:
        raise InvalidInput("Only the sync suite has parts: add `--suite sync`")
    parts = _chosen("part", parts, sync.PARTS)
    seconds = seconds or (_DEVICE_SECONDS if device != "cpu" and peer is None else math.inf)
    with (
        alone(device, settings)
        if peer is None
        else leading(checked_address("--peer", peer), "bench", device, settings)
    ) as rig:
        run = Run(rig, rounds or _ROUNDS, seconds)
        if settings.requires_tls:
            run.notes.append("`tcp` ran inside TLS and its baselines did not, so no target applies")
        if suite == "sync":
            results = sync.measure(run, parts, shapes, nbytes)
        else:
            nbytes = pull.FULL_BYTES if nbytes is None else nbytes
            results = pull.measure(run, shapes, nbytes, pattern, peers)
        results |= {"suite": suite, "notes": run.notes, "failures": run.failures}
        if rig.paired:
            hosts = {"sender": rig.there, "receiver": rig.here}
            results["hosts"] = {side: dataclasses.asdict(host) for side, host in hosts.items()}
        rig.finish(results)
    _say(results, as_json, style)


def _say(results: dict[str, Any], as_json: bool, style: Style) -> None:
    if as_json:
        say_json(results)
    else:
        if hosts := results.get("hosts"):
            style.title(f"From {hosts['sender']['ip']} to {hosts['receiver']['ip']}")
        (sync_table if results["suite"] == "sync" else pull_table).say_results(results, style)
        for line in (*results["notes"], *results["failures"]):
            style.line(f"{line}.")
    if count := len(results["failures"]):
        raise TransferFailed(
            f"{count} of the cases failed: the results say why, and `weightwire doctor` may help"
        )


def _parsed(flag: str, text: str | None, parse: Callable[[str], _T]) -> _T | None:
    try:
        return None if text is None else parse(text)
    except (ValueError, re.error) as error:
        raise InvalidInput(f"{flag} {text!r} is invalid: {error}") from None


def _chosen(kind: str, asked: Sequence[str] | None, known: Sequence[str]) -> list[str]:
    if unknown := set(asked or ()) - set(known):
        choices = f"{', '.join(known[:-1])} or {known[-1]}"
        raise InvalidInput(f"There is no {kind} {unknown.pop()!r}: choose {choices}")
    return [name for name in known if not asked or name in asked]
