"""The way to the coordinator. Every call has a deadline, and is repeated until then if lost."""

import itertools
import logging
import random
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import grpc

from weightwire.addresses import Address
from weightwire.errors import (
    Conflict,
    InvalidInput,
    NotFound,
    Unauthorized,
    Unavailable,
    client_closed,
)
from weightwire.protocol import certificates
from weightwire.protocol.grpc_channel import GrpcChannel
from weightwire.protocol.keyring import Keyring
from weightwire.protocol.routes import Service
from weightwire.protocol.tls_verdicts import Verdict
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
    """Of several coordinators it keeps to one, chosen by chance, until that one is lost."""

    def __init__(self, settings: Settings, service: Service) -> None:
        self.has_answered = False
        self.keyring = Keyring(settings)
        self._settings = settings
        self._service = service.calls.name
        self._closed = threading.Event()
        self._servers = random.sample(settings.server, len(settings.server))
        certificates.check(settings)
        self._channels = [
            GrpcChannel(settings, at, service, CHANNEL_OPTIONS) for at in self._servers
        ]
        self._in_use = 0

    def close(self) -> None:
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def call(self, method: str, request: Any, patience: float | None, wait: float = 0) -> Any:
        """`patience` is how long it keeps trying. `None` is for a call that may fail.

        However little it has, each coordinator gets one attempt.
        """
        began = time.monotonic()
        give_up = began + (BRIEFLY if patience is None else patience)
        if self._settings.archive and not self.has_answered and give_up <= began + BRIEFLY:
            give_up = began  # There may well be none, and no step should wait to find that out.
        pause, warned, count, at = 0.05, False, len(self._servers), self._in_use
        verdicts: dict[Address, Verdict | None] = {}
        for attempt in itertools.count(1):
            now = time.monotonic()
            watching = min(max(began + wait - now, 0), MAX_WATCH_SECONDS)
            if wait:
                request.wait_seconds = watching
            answering = self._settings.stall_timeout
            if patience is not None:
                answering = min(answering, give_up - now - watching)
            try:
                limit = watching + max(answering, MIN_ATTEMPT_SECONDS)
                ask = self._channels[at].method(method)
                reply = ask(request, timeout=limit, metadata=self.keyring.headers())
                self.has_answered, self._in_use = True, at
                return reply
            except ValueError:  # How gRPC says that the channel is closed.
                if not self._closed.is_set():
                    raise
            except grpc.RpcError as error:
                if not self._closed.is_set():
                    server = self._servers[at]
                    verdicts[server] = self._channels[at].distrust(error)
                    is_hopeless = all(verdicts.values()) or time.monotonic() >= give_up
                    if not _is_lost(error) or (attempt >= count and is_hopeless):
                        # In no variable, or it and this frame would keep the caller's alive.
                        raise self._explain(error, server, verdicts) from None
                    is_long = attempt >= count and time.monotonic() - began > _WARN_AFTER_SECONDS
                    if is_long and not warned:
                        warned = True
                        why = str(self._explain(error, server, verdicts))
                        log.warning("%s. Trying for up to %.0f s.", why, give_up - began)
            except BaseException as interruption:  # Whatever a signal's handler raises.
                _release_locks_left_by(interruption)
                raise
            at = (at + 1) % count
            rest = 0 if attempt % count else random.uniform(pause / 2, pause)
            if self._closed.wait(min(rest, give_up - time.monotonic())):
                break
            pause = min(2 * pause, 2.0) if rest else pause
        raise client_closed()

    def _explain(
        self, error: grpc.RpcError, server: Address, verdicts: dict[Address, Verdict | None]
    ) -> Exception:
        code, details = error.code(), printable(error.details() or "")
        who = f"The coordinator at {server}"
        if code == grpc.StatusCode.UNAUTHENTICATED:
            problem = "refused the token" if self._settings.token else "needs a token"
            problem += f" ({details})" if details.startswith("Kubernetes") else ""
            return Unauthorized(f"{who} {problem}: set WEIGHTWIRE_TOKEN to one that it accepts")
        if code == grpc.StatusCode.PERMISSION_DENIED:
            return Unauthorized(f"{who} refuses. {details}")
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
                "or upgrade whichever is older"
            )
        if details.startswith("The ") or not _is_lost(error):
            return Unavailable(f"{who} failed. {details}")
        for distrusted, verdict in verdicts.items():
            if verdict is not None:
                return Unavailable(f"The coordinator at {distrusted} cannot be used, as {verdict}")
        if "http1.x server" in details:
            return Unavailable(
                f"{who} cannot be reached, as a web server answers there: point the `server` "
                "setting (WEIGHTWIRE_SERVER) at the port of `--listen`, and not that of `--http`"
            )
        # gRPC's own text nests several layers. The last says what happened.
        cause = "no reply" if code != grpc.StatusCode.UNAVAILABLE else details.rpartition(": ")[2]
        others = f", nor can any other of {self._settings.server}" * (len(self._servers) > 1)
        return Unavailable(
            f"{who} cannot be reached ({cause}){others}: start one with `weightwire serve`, or "
            "point the `server` setting (WEIGHTWIRE_SERVER) at yours"
        )


def _release_locks_left_by(interruption: BaseException) -> None:
    """gRPC's `with` on its channel's `Condition` runs Python code, where a signal's handler may
    raise with the lock held. Every other thread's calls, heartbeats too, would then wait for ever.
    """
    halves = (threading.Condition.__enter__.__code__, threading.Condition.__exit__.__code__)
    for frame, _ in traceback.walk_tb(interruption.__traceback__):
        if frame.f_code in halves:
            with suppress(RuntimeError):  # This thread does not hold it.
                frame.f_locals["self"].release()


def _is_lost(error: grpc.RpcError) -> bool:
    # A coordinator that stops cancels the calls that it was answering.
    return error.code() in (*_LOST, grpc.StatusCode.CANCELLED)
