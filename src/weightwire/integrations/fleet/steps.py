"""Taking one engine to a version: prefetch, pause, apply, resume."""

import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from weightwire.errors import Unavailable, WeightwireError
from weightwire.integrations.fleet.dialects import Dialect, dialect_at
from weightwire.integrations.fleet.link import Link
from weightwire.integrations.fleet.messages import Answer, EngineReport, report_of

_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25  # Each poll takes a turn between two of the engine's steps.


class Order(NamedTuple):
    model: str
    version: str
    lora: str | None
    aborts: bool
    timeout: float

    @property
    def names(self) -> dict[str, Any]:
        return {"model": self.model, "version": self.version, "lora": self.lora}


def report_on(
    link: Link, dialect: Dialect | None = None, step: str = "status", **more: Any
) -> EngineReport:
    try:
        dialect = dialect or dialect_at(link)
        answers = dialect.require(step)
        return report_of(link.url, answers, is_paused=dialect.is_paused(answers), **more)
    except WeightwireError as error:
        return EngineReport(link.url, "unreachable", error=more.get("error") or str(error))


def update_one(link: Link, order: Order) -> EngineReport:
    try:
        dialect = dialect_at(link)
    except WeightwireError as error:
        return EngineReport(link.url, "unreachable", error=str(error))
    try:
        answers = _prefetch(dialect, order)
        seconds = (_apply if order.lora is None else _load_adapter)(dialect, order, answers)
    except WeightwireError as error:
        return report_on(link, dialect, "leave", error=str(error))
    return report_on(link, dialect, "leave", error=None, paused_seconds=seconds)


def _prefetch(dialect: Dialect, order: Order) -> list[Answer]:
    """The ranks give up by themselves, after `timeout` without progress."""
    deadline, pause = time.monotonic() + order.timeout, _FIRST_POLL_SECONDS
    while True:
        answers = dialect.require("prefetch", **order.names, timeout=order.timeout)
        if not any("busy" in answer for answer in answers):
            break
        if time.monotonic() > deadline:
            raise Unavailable(
                f"Another caller has been updating it for {order.timeout:g} s: "
                "stop that one, or raise `timeout`"
            )
        dialect.ask("leave")  # Or two callers could each keep some of its replicas.
        time.sleep(random.uniform(0, _LAST_POLL_SECONDS))
    while not all(answer["ready"] for answer in answers):
        time.sleep(pause)
        pause = min(pause * 1.2, _LAST_POLL_SECONDS)
        answers = dialect.require("poll", **order.names)
    return answers


def _apply(dialect: Dialect, order: Order, answers: list[Answer]) -> float:
    is_asleep = any(answer["asleep"] for answer in answers)
    write = partial(dialect.apply, order.model, order.version, is_asleep=is_asleep)
    if not is_asleep:
        return _while_paused(dialect, order, answers, write)
    write()
    return 0.0


def _load_adapter(dialect: Dialect, order: Order, answers: list[Answer]) -> float:
    assert order.lora is not None
    if len(paths := {answer["path"] for answer in answers}) > 1:
        raise Unavailable(
            "Its ranks keep the adapter under different paths: give all one cache_dir"
        )
    load, seconds = partial(dialect.load_adapter, order.lora, paths.pop(), answers), 0.0
    if dialect.pauses_for_adapters:
        seconds = _while_paused(dialect, order, answers, load)
    else:
        load()
    dialect.require("apply", **order.names)
    return seconds


def _while_paused(
    dialect: Dialect, order: Order, answers: list[Answer], write: Callable[[], None]
) -> float:
    """Returns how long that was. An engine that was paused for another reason stays so."""
    answers = dialect.require("pause", **order.names, is_serving=not dialect.is_paused(answers))
    resumes, began = any(answer["resumes"] for answer in answers), time.perf_counter()
    dialect.pause(aborts=order.aborts)
    try:
        write()
    except Unavailable:  # With no answer, it may still be writing.
        raise
    except WeightwireError:
        if resumes and report_on(dialect.link, dialect).state == "paused":
            dialect.resume()  # Nothing was written.
        raise
    if resumes:
        dialect.resume()
    return time.perf_counter() - began
