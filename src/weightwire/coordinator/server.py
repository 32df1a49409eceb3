"""The coordinator as a gRPC server. Every call but the health checks needs the token."""

import atexit
import dataclasses
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from weightwire import addresses
from weightwire.addresses import LOOPBACK, Address
from weightwire.coordinator.access.authenticator import Authenticator
from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.access.grants import Signer
from weightwire.coordinator.access.permits import Permits
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.metrics.meter import Meter
from weightwire.coordinator.mounts import Extension, Mount
from weightwire.coordinator.rpc.calls import STOPPING, Calls, streams_of, waiting, waits_of
from weightwire.coordinator.rpc.connections import ConnectionTrimmer
from weightwire.coordinator.rpc.limits import MAX_CALLS, options_for, room_for_connections
from weightwire.coordinator.rpc.requests import RequestDeadline
from weightwire.coordinator.rpc.threads import DaemonPool
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import Store, StoreError
from weightwire.coordinator.web.probes import Probes
from weightwire.coordinator.web.site import open_site
from weightwire.coordinator.web.state import State
from weightwire.errors import InvalidInput
from weightwire.protocol import tls
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.routes import Status, routes
from weightwire.settings import Settings

DRAIN_SECONDS = 20.0  # Kubernetes allows a pod 30 by default.

_FLUSH_SECONDS = 1.0


class Coordinator:
    """A running coordinator. `address` is what to pass to `connect`.

    `http_address` is that of its page, metrics and probes, or `None` without the `http` setting.
    """

    def __init__(
        self, listen: str, settings: Settings, extend: Callable[[Store], Extension] | None = None
    ) -> None:
        self._pid, self._closing, self._is_serving = os.getpid(), threading.Lock(), False
        self._calls = Calls()
        self.http_address: str | None = None
        with ExitStack() as opened:
            self._start(listen, settings, extend, opened)
            self._opened = opened.pop_all()
        atexit.register(self.close)
        self._is_serving = True

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._closing:
            self._is_serving = False
            atexit.unregister(self.close)
            self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _start(
        self,
        listen: str,
        settings: Settings,
        extend: Callable[[Store], Extension] | None,
        opened: ExitStack,
    ) -> None:
        """They close in the reverse order, so the probes answer for as long as calls do."""
        sock = settings.http and opened.enter_context(_listen("The page", settings.http, settings))
        # Bound once by us: gRPC would log a page of text, and not say why it failed.
        with _listen("The coordinator", listen, settings) as trial:
            bound = Address(trial.getsockname()[0], addresses.parse_address(str(listen)).port)
        self._authenticator = authenticator = opened.enter_context(closing(Authenticator(settings)))
        self._store = store = opened.enter_context(closing(open_store(settings.store)))
        extension = None if extend is None else extend(store)
        self._directory = directory = Directory(store, settings.lease)
        self._meter = Meter(directory, store)
        if sock is not None:
            probes = Probes(store, lambda: self._is_serving)
            state = State(directory, settings.topology_levels)
            self._site = open_site(sock, settings, authenticator, probes, self._meter, state)
            opened.callback(self._site.close)
            self.http_address = str(_to_dial(Address(*sock.getsockname()[:2])))
        permits = authenticator.rules and Permits(
            directory, Signer(authenticator.tokens, authenticator.rules)
        )
        self._mounts = mounts = [Mount(SERVICE, directory, permits)]
        mounts += extension.mounts if extension else []
        longest = max(mount.service.max_request_bytes for mount in mounts)
        room, deadline = room_for_connections(), RequestDeadline()
        options = (*options_for(room), ("grpc.max_receive_message_length", longest))
        self._pool = opened.enter_context(DaemonPool())
        self._server = grpc.server(self._pool, None, [deadline], options, MAX_CALLS)
        self._mount(mounts)
        try:
            bound = bound._replace(port=tls.add_port(settings, self._server, bound))
        except RuntimeError:
            raise InvalidInput(f"Cannot listen on {bound}: choose another address") from None
        self._trimmer = opened.enter_context(
            closing(ConnectionTrimmer(bound, room, deadline.end_the_late))
        )
        opened.callback(self._drain)
        self._server.start()
        self._listening_on, self.address = str(bound), str(_to_dial(bound))
        if extension is not None:
            opened.callback(extension.close)
            extension.start(_to_dial(bound))
        opened.callback(self._health.enter_graceful_shutdown)

    def _drain(self) -> None:
        self._server.stop(grace=DRAIN_SECONDS + _FLUSH_SECONDS)  # No more calls begin.
        try:
            self._calls.drain(DRAIN_SECONDS)
        finally:
            # gRPC would wait out the first grace for a frozen client, or a watch of our health.
            self._server.stop(grace=_FLUSH_SECONDS).wait()

    def _mount(self, mounts: Sequence[Mount]) -> None:
        self._health = health.HealthServicer()
        for service, rules, permits, is_open in mounts:
            guard = partial(self._guard, is_open, waits_of(service), streams_of(service))
            handlers = routes(service, rules, guard, permits if self._authenticator.rules else None)
            self._server.add_generic_rpc_handlers([handlers])
            self._health.set(service.path, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    @contextmanager
    def _guard(
        self,
        is_open: bool,
        waits: frozenset[str],
        streams: frozenset[str],
        call: str,
        context: grpc.ServicerContext,
    ) -> Iterator[Caller | None]:
        with self._meter.counting(call), self._calls.during(context, may_wait=call in waits):
            try:
                caller = (
                    None if is_open else self._authenticator.identify(context.invocation_metadata())
                )
                if caller is not None:
                    self._trimmer.vouch_for(context.peer())
                with waiting() if call in streams else nullcontext():
                    yield caller
            except StoreError as error:
                why = f"The store is not working: {error}" if self._is_serving else STOPPING
                raise Status(grpc.StatusCode.UNAVAILABLE, why) from None


def serve_privately(listen: str = "127.0.0.1:0", **arguments: object) -> Coordinator:
    """For one job of our own. The variables that are meant for the fleet's are left out."""
    settings = Settings.gather(arguments)
    return Coordinator(
        listen, dataclasses.replace(settings, store="memory://", http=None, access="")
    )


def _listen(who: str, address: object, settings: Settings) -> socket.socket:
    try:
        host, port = addresses.parse_address(str(address))
        ip = addresses.own_ip(host)
        if not addresses.is_loopback(ip):
            settings.require_protection(who, ip)
        return addresses.listen_on(ip, port)
    except ValueError as error:
        raise InvalidInput(f"Cannot listen on {address!r}: {error}") from None
    except OSError as error:
        cause = addresses.explain(error)
        raise InvalidInput(
            f"Cannot listen on {address} ({cause}): choose another address"
        ) from None


def _to_dial(bound: Address) -> Address:
    if addresses.is_wildcard(bound.host):
        return bound._replace(host="::1" if ":" in bound.host else addresses.own_ip(LOOPBACK))
    return bound
