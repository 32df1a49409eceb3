"""Live updates for running vLLM and SGLang servers. It needs neither torch nor the engines."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from weightwire.errors import InvalidInput, first_few
from weightwire.integrations.fleet.link import Link
from weightwire.integrations.fleet.messages import EngineReport, UpdateFailed
from weightwire.integrations.fleet.steps import Order, report_on, update_one
from weightwire.protocol.names import check_text
from weightwire.settings import Settings, timeout_argument

__all__ = ["EngineReport", "UpdateFailed", "status", "update"]

MAX_AT_ONCE = 1024


def update(
    urls: str | Iterable[str],
    model: str,
    version: str,
    *,
    lora: str | None = None,
    abort: bool = False,
    api_key: str | None = None,
    timeout: float | None = None,
) -> list[EngineReport]:
    """Take each engine to a version, all at once. Raises `UpdateFailed` unless all got there.

    With `lora`, the version is an adapter's folder, and is loaded under that name. Running requests
    go on with the new weights, or with `abort` are ended.
    """
    seconds = timeout_argument(timeout, settings := Settings.gather({}))
    if not isinstance(abort, bool):
        raise InvalidInput(f"`abort` must be True or False, not {repr(abort)[:80]}")
    name = None if lora is None else check_text("lora", lora)
    order = Order(check_text("model", model), check_text("version", version), name, abort, seconds)
    links = _links(urls, api_key, max(seconds, settings.timeout))
    reports = _for_each(links, partial(update_one, order=order))
    if failed := [str(report) for report in reports if report.error]:
        raise UpdateFailed(
            f"{len(failed)} of {len(reports)} engines did not take version {version!r} of "
            f"{model!r}: {first_few(failed, separator='; ')}",
            reports,
        )
    return reports


def status(
    urls: str | Iterable[str], *, api_key: str | None = None, timeout: float = 30
) -> list[EngineReport]:
    """What each engine runs. One that does not answer is reported, and raises nothing."""
    seconds = timeout_argument(timeout, Settings.gather({}))
    return _for_each(_links(urls, api_key, seconds or 1), report_on)


def _links(urls: object, api_key: str | None, timeout: float) -> list[Link]:
    given = urls if isinstance(urls, Iterable) and not isinstance(urls, str) else [urls]
    links = [Link(url, api_key, timeout) for url in given]
    if not links or len({link.url for link in links}) < len(links):
        raise InvalidInput("Give the URL of at least one engine, and each only once")
    return links


def _for_each(links: list[Link], work: Callable[[Link], EngineReport]) -> list[EngineReport]:
    with ThreadPoolExecutor(min(len(links), MAX_AT_ONCE), "weightwire-fleet") as pool:
        return list(pool.map(work, links))
