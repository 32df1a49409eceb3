"""The way to the coordinator. Every call has a deadline, and is repeated until then if lost."""

import logging
import random
import threading
import time
from typing import Any

import grpc

from weightwire.errors import Conflict, InvalidInput, NotFound, Unauthorized, Unavailable
from weightwire.protocol import auth
from weightwire.protocol.routes import Service, stubs
from weightwire.settings import Settings
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

MAX_WATCH_SECONDS = 20.0  # A watch is renewed this often, which notices a coordinator that hangs.
MIN_ATTEMPT_SECONDS = 1.0  # Even a `timeout` of 0 gets one real attempt.
BRIEFLY = 0.5  # How long to keep trying where the work can go on without the coordinator.

_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_WARN_AFTER_SECONDS = 3.0
_MAX_REPLY_BYTES = 256 << 20
CHANNEL_OPTIONS = (
    ("grpc.enable_http_proxy", 0),  # Dial what the user named, whatever http_proxy says.
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),  # A new client does not inherit another's backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.max_receive_message_length", _MAX_REPLY_BYTES),
)


class Unspoken(Unavailable):
    """It answers, but has no such service."""


class Link:
    def __init__(self, settings: Settings, service: Service) -> None:
        self.has_answered = False
        self._settings = settings
        self._service = service.calls.name
        self._closed = threading.Event()
        self._proof = ((auth.COORDINATOR_HEADER, auth.coordinator_proof(settings.token)),)
        self._channel = grpc.insecure_channel(f"dns:///{settings.server}", CHANNEL_OPTIONS)
        self._methods = stubs(self._channel, service)

    def close(self) -> None:
        self._closed.set()
        self._channel.close()

    def call(self, method: str, request: Any, patience: float | None, wait: float = 0) -> Any:
        """`patience` is how long it keeps trying. `None` is for a call that may fail."""
        began = time.monotonic()
        give_up = began + (BRIEFLY if patience is None else patience)
        if self._settings.archive and not self.has_answered and give_up <= began + BRIEFLY:
            give_up = began  # There may well be none, and no step should wait to find that out.
        pause, warned = 0.05, False
        while True:
            now = time.monotonic()
            watching = min(max(began + wait - now, 0), MAX_WATCH_SECONDS)
            if wait:
                request.wait_seconds = watching
            answering = self._settings.stall_timeout
            if patience is not None:
                answering = min(answering, give_up - now - watching)
            try:
                limit = watching + max(answering, MIN_ATTEMPT_SECONDS)
                reply = self._methods[method](request, timeout=limit, metadata=self._proof)
                self.has_answered = True
                return reply
            except ValueError:  # How gRPC says that the channel is closed.
                if not self._closed.is_set():
                    raise
            except grpc.RpcError as error:
                if not self._closed.is_set():
                    if not _is_lost(error) or time.monotonic() >= give_up:
                        # In no variable, or it and this frame would keep the caller's alive.
                        raise self._explain(error) from None
                    if not warned and time.monotonic() - began > _WARN_AFTER_SECONDS:
                        warned = True
                        why = str(self._explain(error))
                        log.warning("%s. Trying for up to %.0f s.", why, give_up - began)
            if self._closed.wait(min(random.uniform(pause / 2, pause), give_up - time.monotonic())):
                raise InvalidInput("This client is closed: make another with connect()")
            pause = min(2 * pause, 2.0)

    def _explain(self, error: grpc.RpcError) -> Exception:
        code, details = error.code(), printable(error.details() or "")
        who = f"The coordinator at {self._settings.server}"
        if code == grpc.StatusCode.UNAUTHENTICATED:
            problem = "refused the token" if self._settings.token else "needs a token"
            return Unauthorized(
                f"{who} {problem}: set WEIGHTWIRE_TOKEN to the one that it runs with"
            )
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            return InvalidInput(details)
        if code == grpc.StatusCode.NOT_FOUND:
            return NotFound(details)
        if code in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.ALREADY_EXISTS):
            return Conflict(details)
        if code == grpc.StatusCode.UNIMPLEMENTED and self._service != "Coordinator":
            return Unspoken(f"{who} has no {self._service}: run one with `weightwire serve`")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return Unspoken(
                f"{who} does not speak this weightwire's protocol: check the `server` setting, "
                "or upgrade it"
            )
        if details.startswith("The store") or not _is_lost(error):
            return Unavailable(f"{who} failed. {details}")
        # gRPC's own text nests several layers. The last says what happened.
        cause = "no reply" if code != grpc.StatusCode.UNAVAILABLE else details.rpartition(": ")[2]
        return Unavailable(
            f"{who} cannot be reached ({cause}): start one with `weightwire serve`, or point the "
            "`server` setting (WEIGHTWIRE_SERVER) at yours"
        )


def _is_lost(error: grpc.RpcError) -> bool:
    # A coordinator that stops cancels the calls that it was answering.
    return error.code() in (*_LOST, grpc.StatusCode.CANCELLED)
