"""Taking one engine to a version: prefetch, pause, apply, resume."""

import time
from typing import Any, NamedTuple

from weightwire.errors import Unavailable, WeightwireError
from weightwire.integrations.fleet.dialects import Dialect, dialect_at
from weightwire.integrations.fleet.link import Link, Refused
from weightwire.integrations.fleet.messages import Answer, EngineReport

_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25  # Each poll takes a turn between two of the engine's steps.


class Order(NamedTuple):
    model: str
    version: str
    lora: str | None
    aborts: bool
    timeout: float


def report_on(link: Link, dialect: Dialect | None = None, **more: Any) -> EngineReport:
    try:
        dialect = dialect or dialect_at(link)
        answers = dialect.require("status")
        return EngineReport.of(link.url, answers, is_paused=dialect.is_paused(answers), **more)
    except WeightwireError as error:
        return EngineReport(link.url, "unreachable", error=more.get("error") or str(error))


def update_one(link: Link, order: Order) -> EngineReport:
    dialect = None
    try:
        dialect = dialect_at(link)
        answers = _prefetch(dialect, order)
        if order.lora is None:
            return report_on(
                link, dialect, error=None, paused_seconds=_apply(dialect, order, answers)
            )
        _load_adapter(dialect, order, answers)
        return report_on(link, dialect, error=None)
    except WeightwireError as error:
        return report_on(link, dialect, error=str(error))


def _prefetch(dialect: Dialect, order: Order) -> list[Answer]:
    """The ranks give up by themselves, after `timeout` without progress."""
    fields = {"model": order.model, "version": order.version, "lora": order.lora}
    answers, pause = (
        dialect.require("prefetch", **fields, timeout=order.timeout),
        _FIRST_POLL_SECONDS,
    )
    while not all(answer["ready"] for answer in answers):
        time.sleep(pause)
        pause = min(pause * 1.2, _LAST_POLL_SECONDS)
        answers = dialect.require("poll", **fields)
    return answers


def _apply(dialect: Dialect, order: Order, answers: list[Answer]) -> float:
    """Returns how long it was paused. An engine that somebody else has paused stays so."""
    before = EngineReport.of("", answers, is_paused=dialect.is_paused(answers)).state
    if before == "asleep" or any(answer["asleep"] for answer in answers):
        dialect.apply(order.model, order.version, is_asleep=True)
        return 0.0
    began = time.perf_counter()
    dialect.pause(aborts=order.aborts)
    try:
        dialect.apply(order.model, order.version, is_asleep=False)
    except Refused:
        if before == "serving" and report_on(dialect.link, dialect).state == "paused":
            dialect.resume()  # Nothing was written.
        raise
    if before != "paused":
        dialect.resume()
    return time.perf_counter() - began


def _load_adapter(dialect: Dialect, order: Order, answers: list[Answer]) -> None:
    assert order.lora is not None
    if len(paths := {answer["path"] for answer in answers}) > 1:
        raise Unavailable(
            "Its ranks keep the adapter under different paths: give all one cache_dir"
        )
    dialect.load_adapter(order.lora, paths.pop(), answers)
    dialect.require("apply", model=order.model, version=order.version, lora=order.lora)
