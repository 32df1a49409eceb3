"""Both ends of a gRPC service, built from its own list of calls so that none can be forgotten."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from weightwire.errors import InvalidInput

Guard = Callable[[str, grpc.ServicerContext], AbstractContextManager[object]]
"""Runs around each call, with its name. It yields the caller, or raises `Status`."""


class Service(NamedTuple):
    path: str
    calls: ServiceDescriptor
    max_request_bytes: int


class Status(Exception):
    """Ends a call with this code."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


def stubs(channel: grpc.Channel, service: Service) -> dict[str, Any]:
    return {
        call.name: (channel.unary_stream if _is_stream(call) else channel.unary_unary)(
            f"/{service.path}/{call.name}",
            GetMessageClass(call.input_type).SerializeToString,
            GetMessageClass(call.output_type).FromString,
        )
        for call in service.calls.methods
    }


def routes(
    service: Service,
    rules: object,
    guard: Guard = lambda *_: nullcontext(),
    permits: object | None = None,
) -> grpc.GenericRpcHandler:
    """`rules` has a method for each call, named in snake case. A stream's is a generator.

    So has `permits`. Each of those takes the caller, the request and the rule, and answers for it.
    """

    def rule_for(call: MethodDescriptor) -> Callable[[object, Any], Any]:
        rule = getattr(rules, name := _snake_case(call.name))
        if permits is None:
            return lambda _, request: rule(request)
        permit = getattr(permits, name)
        return lambda caller, request: permit(caller, request, rule)

    handlers = {c.name: _handler(service, c, rule_for(c), guard) for c in service.calls.methods}
    return grpc.method_handlers_generic_handler(service.path, handlers)


def _handler(
    service: Service, call: MethodDescriptor, rule: Callable[[object, Any], Any], guard: Guard
) -> "grpc.RpcMethodHandler[bytes, Any]":
    kind = GetMessageClass(call.input_type)

    # Not left to gRPC, so that nothing is parsed for a caller whom the guard refuses.
    def parse(data: bytes) -> Any:
        if len(data) > service.max_request_bytes:
            raise Status(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"The request is {len(data):,} bytes: the limit is {service.max_request_bytes:,}",
            )
        try:
            return kind.FromString(data)
        except (DecodeError, UnicodeDecodeError):
            raise InvalidInput(f"The request is not a {call.input_type.name}") from None

    def answer(data: bytes, context: grpc.ServicerContext) -> Any:
        with _ending(context), guard(call.name, context) as caller:
            return rule(caller, parse(data))

    def stream(data: bytes, context: grpc.ServicerContext) -> Iterator[Any]:
        with _ending(context), guard(call.name, context) as caller:
            yield from rule(caller, parse(data))

    serialize = GetMessageClass(call.output_type).SerializeToString
    if _is_stream(call):
        return grpc.unary_stream_rpc_method_handler(stream, None, serialize)
    return grpc.unary_unary_rpc_method_handler(answer, None, serialize)


@contextmanager
def _ending(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
    except Status as status:
        context.abort(status.code, str(status))


def _is_stream(call: MethodDescriptor) -> bool:
    return bool(call.server_streaming)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
