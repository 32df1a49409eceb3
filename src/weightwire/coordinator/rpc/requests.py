"""Calls whose request has yet to arrive.

gRPC gives each a thread and a place among the calls, before any token is checked, and would wait
for as long as the caller likes. So every call is taken as a stream, and its request awaited here.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import grpc

from weightwire.coordinator.rpc import limits
from weightwire.protocol.strangers import Strangers


class RequestDeadline(grpc.ServerInterceptor):
    def __init__(self) -> None:
        self._strangers: Strangers[grpc.ServicerContext] = Strangers(
            limits.MAX_UNSPOKEN_CALLS, limits.REQUEST_SECONDS, lambda context: context.cancel()
        )
        self._handlers: dict[str, Any] = {}

    def end_the_late(self) -> None:
        self._strangers.evict_the_late()

    def intercept_service(
        self, continuation: Callable[[Any], Any], handler_call_details: grpc.HandlerCallDetails
    ) -> Any:
        if (method := handler_call_details.method) not in self._handlers:
            if (handler := continuation(handler_call_details)) is None:
                return None
            self._handlers[method] = self._as_stream(handler)
        return self._handlers[method]

    def _as_stream(self, handler: Any) -> Any:
        answer = handler.unary_unary or handler.unary_stream

        @wraps(answer)  # gRPC reads attributes of the health service's `Watch`.
        def receive(requests: Iterator[Any], context: grpc.ServicerContext, *more: Any) -> Any:
            self._strangers.enter(context, context.peer().rpartition(":")[0])
            try:
                request = next(requests, None)
            finally:
                self._strangers.leave(context)
            if request is None:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, "The call has no request")
            return answer(request, context, *more)

        codecs = handler.request_deserializer, handler.response_serializer
        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(receive, *codecs)
        return grpc.stream_unary_rpc_method_handler(receive, *codecs)
