"""The coordinator as a gRPC server. Every call but the health checks needs the token."""

import atexit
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
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.mounts import Access, Door, Extension, Mount
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import Store, StoreError
from weightwire.coordinator.threads import DaemonPool
from weightwire.errors import InvalidInput
from weightwire.protocol.directory_client import SERVICE
from weightwire.protocol.routes import Status, routes
from weightwire.settings import Settings

MAX_CALLS = 10_000

_GRACE_SECONDS = 1.0
_OPTIONS = (
    ("grpc.so_reuseport", 0),  # Or two coordinators would share a port and split the fleet.
    # By default gRPC hangs up on a client that pings while idle, or oftener than every 5 minutes.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)


class Coordinator:
    """A running coordinator. `address` is what to pass to `connect`."""

    def __init__(
        self, listen: str, settings: Settings, extend: Callable[[Store], Extension] | None = None
    ) -> None:
        bound = _check_address(listen, settings)
        self._door = Door(settings.token)
        self._store = open_store(settings.store)
        self._pool = DaemonPool()
        self._extension = None if extend is None else extend(self._store)
        mounts = [Mount(SERVICE, Directory(self._store, settings.lease), Access.PROOF)]
        mounts += self._extension.mounts if self._extension else []
        longest = max(mount.service.max_request_bytes for mount in mounts)
        options = (*_OPTIONS, ("grpc.max_receive_message_length", longest))
        self._server = grpc.server(self._pool, options=options, maximum_concurrent_rpcs=MAX_CALLS)
        self._mount(mounts)
        try:
            port = self._server.add_insecure_port(str(bound))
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _mount(self, mounts: Sequence[Mount]) -> None:
        self._health = health.HealthServicer()
        for service, rules, access in mounts:
            guard = partial(self._guard, access)
            self._server.add_generic_rpc_handlers([routes(service, rules, guard)])
            self._health.set(service.path, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    @contextmanager
    def _guard(self, access: Access, context: grpc.ServicerContext) -> Iterator[None]:
        if not self._door.admits(access, context.invocation_metadata()):
            raise Status(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong")
        try:
            yield
        except StoreError as error:
            why = "it is stopping" if self._closed else f"The store is not working: {error}"
            raise Status(grpc.StatusCode.UNAVAILABLE, why) from None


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
