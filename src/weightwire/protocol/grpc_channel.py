"""The gRPC channel to one coordinator. It follows renewed TLS files, and knows when TLS fails."""

import math
import threading
import time
from typing import Any

import grpc

from weightwire.addresses import Address
from weightwire.protocol import certificates, tls
from weightwire.protocol.routes import Service, stubs
from weightwire.protocol.tls_diagnosis import diagnose
from weightwire.protocol.tls_verdicts import Verdict
from weightwire.settings import Settings

_VERDICT_SECONDS = 1.0
_DIAGNOSIS_SECONDS = 2.0
_NOT_CONNECTED = "failed to connect"
# Asking again would only wait again. A refusal may be from just one of a name's addresses.
_NO_ANSWER = ("timed out", "timeout", "no route to host")


class GrpcChannel:
    def __init__(
        self, settings: Settings, address: Address, service: Service, options: tls.Options
    ) -> None:
        self.address = address
        self._settings, self._service, self._options = settings, service, options
        self._lock, self._is_closed = threading.Lock(), False
        self._channels: list[grpc.Channel] = []
        self._verdict: Verdict | None = None
        self._judged_at = -math.inf
        self._open(self._current_files())

    def method(self, name: str) -> Any:
        if (files := self._current_files()) is not self._files:
            with self._lock:
                if files is not self._files and not self._is_closed:
                    self._open(files)
        return self._methods[name]

    def distrust(self, error: grpc.RpcError) -> Verdict | None:
        """If that call failed for TLS, so that waiting will not help."""
        details = (error.details() or "").lower()
        if _NOT_CONNECTED not in details or any(cause in details for cause in _NO_ANSWER):
            return None
        if time.monotonic() - self._judged_at >= _VERDICT_SECONDS:
            self._verdict = diagnose(self._settings, self.address, _DIAGNOSIS_SECONDS)
            self._judged_at = time.monotonic()
        return self._verdict

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for channel in self._channels:
                channel.close()

    def _current_files(self) -> certificates.Certificates | None:
        return certificates.current(self._settings) if self._settings.requires_tls else None

    def _open(self, files: certificates.Certificates | None) -> None:
        """The channel before it stays open, for the calls that are under way."""
        self._channels.append(tls.open_channel(self._settings, self.address, self._options))
        self._methods = stubs(self._channels[-1], self._service)
        self._judged_at, self._files = -math.inf, files
        if len(self._channels) > 2:
            self._channels.pop(0).close()
