"""The health and ping services."""

import time

import weightwire
from weightwire.modelexpress.protocol.api_pb2 import ApiRequest, ApiResponse
from weightwire.modelexpress.protocol.health_pb2 import HealthRequest, HealthResponse


class Basics:
    def __init__(self) -> None:
        self._began = time.monotonic()

    def get_health(self, request: HealthRequest) -> HealthResponse:
        uptime = int(time.monotonic() - self._began)
        return HealthResponse(version=weightwire.__version__, status="ok", uptime=uptime)

    def send_request(self, request: ApiRequest) -> ApiResponse:
        if request.action == "ping":
            return ApiResponse(success=True, data=b'{"message":"pong"}')
        return ApiResponse(error=f"There is no action {request.action[:80]!r}: send 'ping'")
