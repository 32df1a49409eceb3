"""The coordinator as a gRPC server. Every call but the health checks needs the token."""

import atexit
import dataclasses
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.access.door import Door
from weightwire.coordinator.access.grants import Signer
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.limits import MAX_CALLS, OPTIONS
from weightwire.coordinator.meter import Meter
from weightwire.coordinator.mounts import Extension, Mount
from weightwire.coordinator.permits import Permits
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import Store, StoreError
from weightwire.coordinator.threads import DaemonPool
from weightwire.errors import InvalidInput
from weightwire.protocol import tls
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.routes import Status, routes
from weightwire.settings import Settings

_GRACE_SECONDS = 1.0


class Coordinator:
    """A running coordinator. `address` is what to pass to `connect`."""

    def __init__(
        self, listen: str, settings: Settings, extend: Callable[[Store], Extension] | None = None
    ) -> None:
        bound = _check_address(listen, settings)
        self._door = Door(settings)
        self._store = open_store(settings.store)
        self._pool = DaemonPool()
        self._extension = None if extend is None else extend(self._store)
        directory, door = Directory(self._store, settings.lease), self._door
        self._meter = Meter(directory, self._store)
        permits = door.rules and Permits(directory, Signer(door.tokens, door.rules))
        self._mounts = mounts = [Mount(SERVICE, directory, permits)]
        mounts += self._extension.mounts if self._extension else []
        longest = max(mount.service.max_request_bytes for mount in mounts)
        options = (*OPTIONS, ("grpc.max_receive_message_length", longest))
        self._server = grpc.server(self._pool, options=options, maximum_concurrent_rpcs=MAX_CALLS)
        self._mount(mounts)
        try:
            port = tls.add_port(settings, self._server, bound)
        except RuntimeError:
            self._store.close()
            raise InvalidInput(f"Cannot listen on {bound}: choose another address") from None
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._closed = False
        self._server.start()
        self.listening_on = str(Address(bound.host, port))
        if addresses.is_wildcard(bound.host):
            bound = bound._replace(host="::1" if ":" in bound.host else "127.0.0.1")
        self.address = str(Address(bound.host, port))
        if self._extension is not None:
            self._extension.start(Address(bound.host, port))
        atexit.register(self.close)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._closing:
            if not self._closed:
                self._closed = True
                atexit.unregister(self.close)
                self._health.enter_graceful_shutdown()
                if self._extension is not None:
                    self._extension.close()
                stopped = self._server.stop(grace=_GRACE_SECONDS)
                self._store.close()  # This ends the watches.
                stopped.wait()
                self._pool.shutdown()
                self._door.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _mount(self, mounts: Sequence[Mount]) -> None:
        self._health = health.HealthServicer()
        for service, rules, permits, is_open in mounts:
            guard = partial(self._guard, is_open)
            handlers = routes(service, rules, guard, permits if self._door.rules else None)
            self._server.add_generic_rpc_handlers([handlers])
            self._health.set(service.path, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    @contextmanager
    def _guard(
        self, is_open: bool, call: str, context: grpc.ServicerContext
    ) -> Iterator[Caller | None]:
        with self._meter.counting(call):
            try:
                yield None if is_open else self._door.identify(context.invocation_metadata())
            except StoreError as error:
                why = "it is stopping" if self._closed else f"The store is not working: {error}"
                raise Status(grpc.StatusCode.UNAVAILABLE, why) from None


def serve_privately(listen: str = "127.0.0.1:0", **arguments: object) -> Coordinator:
    """For one job of our own. The variables that are meant for the fleet's are left out."""
    settings = Settings.gather(arguments)
    return Coordinator(
        listen, dataclasses.replace(settings, store="sqlite://", http=None, access="")
    )


def _check_address(listen: object, settings: Settings) -> Address:
    """Bind once ourselves: gRPC would log a page of text, and not say why it failed."""
    try:
        host, port = addresses.parse_address(str(listen))
        ip = addresses.resolve(host)[0]
        if not addresses.is_loopback(ip):
            settings.require_protection("The coordinator", ip)
        addresses.listen_on(ip, port).close()
    except ValueError as error:
        raise InvalidInput(f"Cannot listen on {listen!r}: {error}") from None
    except OSError as error:
        cause = addresses.explain(error)
        raise InvalidInput(f"Cannot listen on {listen} ({cause}): choose another address") from None
    return Address(ip, port)
