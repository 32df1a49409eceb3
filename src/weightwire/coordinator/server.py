"""The coordinator as a gRPC server. Every call but the health check needs the token."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import Any, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from weightwire import addresses
from weightwire.addresses import Address
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.stores import open_store
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.threads import DaemonPool
from weightwire.errors import InvalidInput
from weightwire.protocol import auth
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.directory_client import MAX_MESSAGE_BYTES, SERVICE
from weightwire.settings import Settings

MAX_CALLS = 10_000

_GRACE_SECONDS = 1.0
_OPTIONS = (
    (
        "grpc.so_reuseport",
        0,
    ),  # Or two coordinators would silently share a port and split the fleet.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)


class Coordinator:
    """A running coordinator. `address` is what to pass to `connect`."""

    def __init__(self, listen: str, settings: Settings) -> None:
        bound = _check_address(listen, settings)
        self._proof = auth.coordinator_proof(settings.token).encode() if settings.token else None
        self._store = open_store(settings.store)
        self._pool = DaemonPool()
        self._server = grpc.server(self._pool, options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        self._mount(Directory(self._store, settings.lease))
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
        atexit.register(self.close)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        with self._closing:
            if not self._closed:
                self._closed = True
                atexit.unregister(self.close)
                self._health.enter_graceful_shutdown()
                stopped = self._server.stop(grace=_GRACE_SECONDS)
                self._store.close()  # This ends the watches.
                stopped.wait()
                self._pool.shutdown()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _mount(self, directory: Directory) -> None:
        # Built from the service's own list of calls, so that a new one cannot miss the token check.
        handlers = {
            method.name: grpc.unary_unary_rpc_method_handler(
                self._guarded(getattr(directory, method.name.lower())),
                getattr(pb, method.input_type.name).FromString,
                getattr(pb, method.output_type.name).SerializeToString,
            )
            for method in SERVICE.methods
        }
        service = grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)
        self._server.add_generic_rpc_handlers([service])
        self._health = health.HealthServicer()
        self._health.set(SERVICE.full_name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)

    def _guarded(self, rule: Callable[[Any], Any]) -> Callable[[Any, grpc.ServicerContext], Any]:
        def handle(request: Any, context: grpc.ServicerContext) -> Any:
            given = str(dict(context.invocation_metadata()).get(auth.COORDINATOR_HEADER, ""))
            if self._proof is not None and not auth.matches(given.encode(), self._proof):
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "The token is missing or wrong")
            try:
                return rule(request)
            except InvalidInput as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except StoreError as error:
                why = "it is stopping" if self._closed else f"The store is not working: {error}"
                context.abort(grpc.StatusCode.UNAVAILABLE, why)

        return handle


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
