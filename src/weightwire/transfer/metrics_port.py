"""The one port on which a process serves its metrics, for as long as any client asks for it.

It is global because the counters are. Its settings are those of the oldest client that asks.
"""

import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from http import HTTPStatus

from weightwire.addresses import Address
from weightwire.errors import InvalidInput, Unavailable
from weightwire.protocol import auth, tls
from weightwire.protocol.certificates import Paths
from weightwire.protocol.keyring import tokens_in, tokens_of
from weightwire.settings import Settings
from weightwire.telemetry import metrics
from weightwire.telemetry.series import exposition, gauge
from weightwire.transfer.node import Node
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.serving.server import bind
from weightwire.transport.http import (
    METRICS_TYPE,
    HttpServer,
    OpenRoute,
    Refusal,
    Request,
    Response,
    Route,
)

log = logging.getLogger(__name__)

_YES = Response(b"ok\n")
_NO = Response(b"not ready\n", status=HTTPStatus.SERVICE_UNAVAILABLE)

_lock = threading.RLock()
_members: list["Member"] = []  # Oldest first.
_port: "_Port | None" = None


class Member:
    """A client's part in the metrics of its process, whether or not it asks for the port."""

    def __init__(self, node: Node, *, is_loading: bool = False) -> None:
        self.node, self.is_loading = node, is_loading
        _members.append(self)

    def require_port(self) -> None:
        """Opens it, if it is asked for and not open. Raises `InvalidInput` or `Unavailable`."""
        global _port
        with _lock:
            if _port is None and self.node.settings.metrics_port and self in _members:
                _port = _Port(self.node.settings)

    def try_port(self, *, insist: bool = False) -> None:
        """An engine should not die for want of metrics. Even to `insist` forgives a missing route,
        as the coordinator's name may not resolve yet."""
        try:
            self.require_port()
        except (InvalidInput, Unavailable) as error:
            if insist and isinstance(error, InvalidInput):
                raise
            if self.node.is_news(str(error)):
                log.warning("Not serving metrics. %s.", error)

    def leave(self) -> None:
        global _port
        with _lock:
            if self in _members:
                _members.remove(self)
            asking = [member for member in _members.copy() if member.node.settings.metrics_port]
            if _port is None or any(_terms(m.node.settings) == _port.terms for m in asking):
                return
            _port.server.close()
            _port = None
            for member in asking:
                member.try_port()


class _Port:
    def __init__(self, settings: Settings) -> None:
        self.terms = _terms(settings)
        keys = [tokens_of(settings)] if settings.token else []
        if settings.metrics_token_file:
            keys.append(tokens_in(settings.metrics_token_file, "metrics_token_file"))
        context = partial(tls.server_context, settings, mutual=False)
        context()  # A certificate that is missing is told now, and not at each scrape.
        host, listener = bind(settings, "metrics_port", "The metrics port")
        is_local = not (keys or settings.insecure)
        self.server = HttpServer(
            listener, ROUTES, partial(_admit, keys), tls=context, local_only=is_local
        )
        log.info("Serving metrics on %s.", Address(host, self.server.port))


def _terms(settings: Settings) -> tuple[object, ...]:
    """Clients that agree on these can keep one port between them, and its series in Prometheus."""
    keys = settings.token_file or settings.token, settings.metrics_token_file, settings.insecure
    return settings.host, settings.metrics_port, keys, Paths.of(settings)


def _admit(keys: list[Callable[[], tuple[str, ...]]], request: Request) -> None:
    header = request.headers.get("authorization", "")
    if keys and not any(auth.bears_one_of(header, tokens()) for tokens in keys):
        raise Refusal(
            HTTPStatus.UNAUTHORIZED,
            "The token is missing or wrong: send this process's own, or one from its "
            "`metrics_token_file`, as a Bearer token",
        )


def render() -> bytes:
    nodes = [member.node for member in _members.copy()]
    offers = [offer for node in nodes for offer in node.offers()]
    held = list(filter(_is_held, offers))
    loads = (load for node in nodes if (load := node.load()) is not None)
    gauges = [
        gauge("weightwire_holdings", "Complete holdings that take readers.", len(held)),
        gauge(
            "weightwire_held_bytes",
            "The size of those holdings.",
            sum(offer.memory.manifest.nbytes for offer in held),
        ),
        gauge(
            "weightwire_readers",
            "Pulls that are reading from this process.",
            sum(offer.pulls for offer in offers),
        ),
        gauge(
            "weightwire_load_ratio",
            "The load that this holder reports, from 0 to 1.",
            max(loads, default=None),
        ),
    ]
    return exposition("client", [*(metric.family() for metric in metrics.ALL), *gauges])


def _readiness() -> Response:
    loaded = [member.node for member in _members.copy() if not member.is_loading]
    return _YES if any(_is_held(offer) for node in loaded for offer in node.offers()) else _NO


def _is_held(offer: Offer) -> bool:
    return offer.listing is not None and offer.admitting


ROUTES: dict[str, Route[None] | OpenRoute] = {
    "/healthz": OpenRoute(lambda: _YES),
    "/readyz": OpenRoute(_readiness),
    "/metrics": Route(lambda request, caller: Response(render(), METRICS_TYPE)),
}


def _forget_in_child() -> None:
    """Its copies of the sockets are closed, and its own clients take a port of their own."""
    global _lock, _port
    _lock, _port = threading.RLock(), None
    _members.clear()


os.register_at_fork(after_in_child=_forget_in_child)
