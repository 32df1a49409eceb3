"""`serve` and `seed`, which run until they are interrupted or terminated.

The first signal drains them, and they exit with 0. A second one cuts the drain short.
"""

import contextlib
import dataclasses
import time
from functools import partial
from typing import Any

from weightwire.addresses import Address
from weightwire.aliases.server import check_promises, http_address, listen_address, store_url
from weightwire.cli.admin import listed_versions
from weightwire.cli.output import note, say, say_json, showing_progress
from weightwire.coordinator.rpc.threads import wake_without_preempting
from weightwire.coordinator.server import DRAIN_SECONDS, Coordinator
from weightwire.errors import InvalidInput
from weightwire.modelexpress.server import StockServer
from weightwire.settings import Settings, parse_seconds
from weightwire.storage.fetching.cache import Cache
from weightwire.storage.names import Choice
from weightwire.storage.reading.origin import FilesOrigin
from weightwire.telemetry.logs import is_json
from weightwire.transfer import metrics_port
from weightwire.transfer.node import Node
from weightwire.transfer.verbs.fetch import pin_files
from weightwire.transfer.verbs.seed import seed


def run_coordinator(
    listen: str | None, http: str | None, store: str | None, as_json: bool, **arguments: Any
) -> None:
    if listen is None:
        listen = str(listen_address(Address("127.0.0.1", 8001)))
    arguments["http"] = http_address(listen) if http is None else http
    arguments["store"] = store_url() if store is None else store
    settings = Settings.gather(arguments)
    check_promises(has_cache_limit=bool(settings.cache_bytes))
    wake_without_preempting()
    with contextlib.ExitStack() as running, _until_stopped():
        coordinator = Coordinator(listen, settings, partial(StockServer, settings))
        running.enter_context(coordinator)
        ready = {"address": coordinator.address, "http_address": coordinator.http_address}
        sentence = f"The coordinator is listening on {coordinator._listening_on}"
        if coordinator.http_address is not None:
            scheme = "https" if settings.requires_tls else "http"
            sentence += f", with its page at {scheme}://{coordinator.http_address}/"
        _say_and_wait(as_json, [(ready, sentence)])


def run_seed(
    uris: list[str],
    revision: str | None,
    patterns: tuple[object, object],
    drain_timeout: float | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    settings, choice = Settings.gather(arguments), Choice.checked(*patterns)
    if revision is not None and len(uris) > 1:
        raise InvalidInput("--revision is for one model: write each as ORG/NAME@REVISION")
    try:
        patience = DRAIN_SECONDS if drain_timeout is None else drain_timeout
        patience = parse_seconds(patience, allow_zero=True)
    except ValueError as error:
        raise InvalidInput(f"--drain-timeout is invalid: {error}") from None
    node = Node(settings)
    metrics = metrics_port.Member(node, is_loading=True)
    try:
        with _until_stopped():
            metrics.require_port()
            news = _seed_all(node, uris, revision, choice)
            metrics.is_loading = False
            _say_and_wait(as_json, news)
    finally:
        node.close(patience)
        metrics.leave()


def _seed_all(
    node: Node, uris: list[str], revision: str | None, choice: Choice
) -> list[tuple[object, str]]:
    settings = node.settings
    # All of them first, so that a mistake in the last does not wait for the others' download.
    origins = [pin_files(node, uri, revision, settings.timeout) for uri in uris]
    if not settings.peers:  # A fetch would go on alone, but nobody could find us.
        listed_versions(settings, origins[0].model)
    distinct = {(origin.model, origin.version): origin for origin in origins}
    cache = Cache(settings)
    with contextlib.ExitStack() as kept:  # Or the first might evict the last.
        for name in filter(lambda name: cache.has(*name), distinct):
            kept.callback(cache.enter(*name).close)
        return [_seed(node, origin, choice) for origin in distinct.values()]


def _seed(node: Node, origin: FilesOrigin, choice: Choice) -> tuple[object, str]:
    with showing_progress(f"Fetching {origin.model}"):
        files, tensors = seed(node, origin, choice)
    version, forms = (tensors.version, "tensors and files") if tensors else (files.version, "files")
    ready = {
        "model": files.model,
        "version": version,
        "files_version": files.version,
        "tensors": tensors is not None,
        "path": str(files.path),
        "report": dataclasses.asdict(files.report),
    }
    return ready, f"Serving {files.model} version {version} as {forms}: {files.report}"


def _until_stopped() -> contextlib.AbstractContextManager[None]:
    """Around the start too, which a large model or store makes long, but not around the drain."""
    return contextlib.suppress(KeyboardInterrupt)


def _say_and_wait(as_json: bool, news: list[tuple[object, str]]) -> None:
    tell = note if is_json() else say  # A pod's log has both streams.
    for ready, sentence in news:
        say_json(ready) if as_json else tell(sentence)
    while True:
        # Briefly, for a signal that comes just as a sleep begins is handled only when it ends.
        time.sleep(0.25)
