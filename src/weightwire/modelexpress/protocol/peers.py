"""Single calls to a stock peer. It asks for no token, and so is sent none."""

from typing import Any, Self

import grpc

from weightwire.addresses import parse_address
from weightwire.protocol.link import CHANNEL_OPTIONS
from weightwire.protocol.routes import Service, stubs
from weightwire.telemetry import printable
from weightwire.transport.channel import LinkError

_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class Declined(LinkError):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        if code in _PASSING:  # gRPC's own text nests several layers. The last says what happened.
            details = details.rpartition(": ")[2]
        answer = printable(details[:300])
        super().__init__(
            f"the call ended with {code.name} ({answer})", lasting=code not in _PASSING
        )
        self.code = code


class StockPeer:
    """One connection. Behind a Kubernetes Service, each new one may lead to another pod."""

    def __init__(self, endpoint: str, service: Service, seconds: float) -> None:
        try:
            address = parse_address(endpoint)
        except ValueError as error:
            raise LinkError(f"its address is malformed: {error}", lasting=True) from None
        self._channel = grpc.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS)
        self._stubs, self._seconds = stubs(self._channel, service), seconds

    def call(self, method: str, request: object) -> Any:
        try:
            return self._stubs[method](request, timeout=self._seconds)
        except grpc.RpcError as error:
            raise Declined(error.code(), error.details() or "") from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
