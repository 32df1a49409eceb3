"""`serve` and `seed`, which run until they are interrupted or terminated."""

import contextlib
import dataclasses
import time
from typing import Any

from weightwire import storage
from weightwire.cli.admin import listed_versions
from weightwire.cli.output import say, say_json, showing_progress
from weightwire.client import Client, serve
from weightwire.settings import Settings


def run_coordinator(listen: str, as_json: bool, **settings: Any) -> None:
    with serve(listen, **settings) as coordinator:
        ready = {"address": coordinator.address}
        _run_until_stopped(
            as_json, ready, f"The coordinator is listening on {coordinator.listening_on}"
        )


def run_seed(uri: str, revision: str | None, as_json: bool, **arguments: Any) -> None:
    settings = Settings.gather(arguments)
    origin = storage.pin(uri, revision, settings.timeout)
    if not settings.peers:  # `load` would go on alone, but nobody could find us.
        listed_versions(settings, origin.model)
    with Client(settings) as client:
        with showing_progress("Loading"):
            holding = client.load(uri, revision=revision)
        report = dataclasses.asdict(holding.report)
        _run_until_stopped(
            as_json,
            {"model": holding.model, "version": holding.version, "report": report},
            f"Serving {holding.model} version {holding.version}: {holding.report}",
        )


def _run_until_stopped(as_json: bool, ready: object, sentence: str) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        say_json(ready) if as_json else say(sentence)
        while True:
            time.sleep(3600)
