"""The routes on the `http` address, and who may use them."""

import socket
from collections.abc import Callable
from http import HTTPStatus
from importlib import resources

from grpc import StatusCode

from weightwire.addresses import is_loopback
from weightwire.coordinator.access.authenticator import Authenticator
from weightwire.coordinator.access.callers import ALMIGHTY, Caller
from weightwire.coordinator.metrics.meter import Meter
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.web.probes import Probes
from weightwire.coordinator.web.state import State
from weightwire.protocol import auth, tls
from weightwire.protocol.keyring import tokens_in
from weightwire.protocol.routes import Status
from weightwire.settings import Settings
from weightwire.telemetry import printable
from weightwire.transport.http import (
    METRICS_TYPE,
    HttpServer,
    OpenRoute,
    Refusal,
    Request,
    Response,
    Route,
)

_METRICS = "/metrics"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_STATUS_OF = {
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
}


def open_site(
    listener: socket.socket,
    settings: Settings,
    authenticator: Authenticator,
    probes: Probes,
    meter: Meter,
    state: State,
) -> HttpServer[Caller]:
    path = settings.metrics_token_file
    scrapers: Callable[[], tuple[str, ...]] = (
        tokens_in(path, "metrics_token_file") if path else tuple
    )

    def admit(request: Request) -> Caller:
        given = request.headers.get("authorization", "")
        if request.path == _METRICS and auth.bears_one_of(given, scrapers()):
            return ALMIGHTY
        try:
            return authenticator.identify(request.headers.items())
        except Status as status:
            code = _STATUS_OF.get(status.code, HTTPStatus.SERVICE_UNAVAILABLE)
            how = ": give it as the password, with any user name, or as a Bearer token"
            why = printable(str(status)) + how * (code == HTTPStatus.UNAUTHORIZED)
            raise Refusal(code, why) from None

    routes: dict[str, Route[Caller] | OpenRoute] = {
        "/healthz": OpenRoute(probes.health),
        "/readyz": OpenRoute(probes.readiness),
        _METRICS: _from_store(lambda _, caller: Response(meter.render(caller), METRICS_TYPE)),
        "/state.json": _from_store(lambda _, caller: state.seen_by(caller)),
        **_files(),
    }
    tls.server_context(settings)  # A missing certificate is an error now, not at the first visit.
    return HttpServer(
        listener,
        routes,
        admit,
        tls=lambda: tls.server_context(settings, mutual=False),
        local_only=not settings.token and is_loopback(listener.getsockname()[0]),
    )


def _files() -> dict[str, Route[Caller]]:
    def route(body: bytes, kind: str) -> Route[Caller]:
        headers = {"Content-Security-Policy": _POLICY}
        response = Response(body, f"{kind}; charset=utf-8", headers=headers)
        return Route(lambda *_: response)

    return {
        "/" + file.name.removesuffix("index.html"): route(file.read_bytes(), kind)
        for file in resources.files("weightwire.coordinator.web").joinpath("page").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }


def _from_store(answer: Callable[[Request, Caller], Response]) -> Route[Caller]:
    def guarded(request: Request, caller: Caller) -> Response:
        try:
            return answer(request, caller)
        except StoreError as error:
            why = f"The store is not working: {printable(str(error))}"
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, why) from None

    return Route(guarded)
