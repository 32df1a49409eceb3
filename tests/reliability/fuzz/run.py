"""One target under libFuzzer, in a forked process, for libFuzzer ends the one that it runs in."""

import logging
import mmap
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

import atheris
import xxhash

from tests.reliability.fuzz import guards
from tests.reliability.fuzz.base import SEPARATOR, Target
from tests.reliability.fuzz.mutations import mutate

MAX_INPUT_BYTES = 24 << 10


class Budget(NamedTuple):
    seed: int
    seconds: int = 0
    runs: int = 0
    """In place of `seconds`. Coverage then steers nothing, so no edit of the code changes them."""


class Result(NamedTuple):
    inputs: int
    accepted: int
    seed_edges: int
    edges: int
    faults: list[str]


@atheris.instrument_func  # libFuzzer will not run with no edge at all, as with `runs`.
def parts_of(data: bytes, target: Target) -> list[bytes]:
    parts, count = data.split(SEPARATOR), len(target.seeds[0])
    return parts if target.is_sequence else (parts + [b""] * count)[:count]


class Run:
    """Its folder gets libFuzzer's log, and for each kind of fault an input and a traceback."""

    def __init__(self, make: Callable[[], Target], budget: Budget, folder: Path) -> None:
        self.folder, self._counts = folder, memoryview(mmap.mmap(-1, 16)).cast("q")
        (folder / "corpus").mkdir(parents=True)
        (folder / "work").mkdir()
        sys.stdout.flush()
        if pid := os.fork():
            self.pid = pid
            return
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT), 2)
            os.chdir(folder / "work")
            self._fuzz(make(), budget)
        finally:
            traceback.print_exc()
            os._exit(1)

    def result(self, status: int) -> Result:
        log = (self.folder / "log").read_text(errors="replace")
        edges = [*map(int, re.findall(r"(?:INITED|DONE) +cov: (\d+)", log)), 0, 0]
        faults = [
            f"{path.with_suffix('.input')}\n{path.read_text()}"
            for path in sorted(self.folder.glob("*.fault"))
        ]
        if status or not edges[1]:
            faults.append(f"{self.folder / 'log'}\n{log[-3000:]}")
        return Result(*self._counts, *edges[:2], faults)

    def _fuzz(self, target: Target, budget: Budget) -> None:
        random, escaped = Random(budget.seed), []
        seeds = {SEPARATOR.join(seed) for seed in target.seeds}

        def guided(part):
            return atheris.Mutate(part or b"\0", len(part) + 64)

        def change(data, max_bytes, _):
            # Most of a corpus is refused early, so the seeds keep a share of their own.
            is_fresh = budget.runs or random.random() < 0.5
            parts = random.choice(target.seeds) if is_fresh else parts_of(data, target)
            for _ in range(random.choice([1, 1, 2, 3]) if is_fresh else 1):
                options = {"is_sequence": target.is_sequence, "guided": budget.seconds and guided}
                parts = mutate(parts, target.seeds, random, **options)
            return SEPARATOR.join(parts)[:max_bytes]

        def attempt(data):
            self._counts[0] += 1
            try:
                with guards.capped():
                    target.check(*parts_of(data, target))
                self._counts[1] += 1
            except target.refusals as refusal:
                if data in seeds:
                    escaped.append(refusal)
            except (Exception, guards.Breach) as error:  # noqa: BLE001  Each is reported.
                escaped.append(error)
            while escaped:
                self._note(escaped.pop(), data)

        for number, seed in enumerate(sorted(seeds)):
            (self.folder / "corpus" / str(number)).write_bytes(seed)
        logging.getLogger("weightwire").handlers[:] = [_Formatter()]
        logging.getLogger("weightwire").propagate = False
        threading.excepthook = lambda hook: escaped.append(hook.exc_value)
        guards.confine(str(self.folder))
        flags = {
            "seed": budget.seed,
            "runs": budget.runs or -1,
            "max_total_time": budget.seconds,
            "max_len": MAX_INPUT_BYTES,
            "timeout": guards.HANG_SECONDS,
            "rss_limit_mb": 0,
            "reload": 0,
            "artifact_prefix": f"{self.folder}/",
        }
        arguments = [f"-{name}={value}" for name, value in flags.items()]
        atheris.Setup(["fuzz", *arguments, f"{self.folder}/corpus"], attempt, custom_mutator=change)
        atheris.Fuzz()

    def _note(self, error: BaseException, data: bytes) -> None:
        """Only the first of each kind, so that one fault hides no other."""
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if "/weightwire/" in frame.filename] or frames
        kind = f"{type(error).__name__}-{xxhash.xxh32_hexdigest(repr(ours[-1]).encode())}"
        if not (path := self.folder / f"{kind}.fault").exists():
            path.with_suffix(".input").write_bytes(data)
            path.write_text("".join(traceback.format_exception(error))[-4000:], errors="replace")


class _Formatter(logging.Handler):
    """Shows nothing, but a message that cannot be made is a fault too."""

    def emit(self, record: logging.LogRecord) -> None:
        record.getMessage()
