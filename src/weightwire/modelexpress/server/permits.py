"""What each call of a stock client needs under rules. Its model is its `model_name`.

A stock replica offers what it has read by publishing it, so only a generator that takes leases, or
a client that only downloads, gets by with `read`.
"""

from collections.abc import Callable
from typing import Any

from grpc import StatusCode

from weightwire.coordinator.access.callers import Caller
from weightwire.modelexpress.protocol import p2p_pb2, refit_pb2
from weightwire.modelexpress.protocol.records_pb2 import SurveyReply
from weightwire.modelexpress.server.models.asked import Asked
from weightwire.modelexpress.server.sources import Sources
from weightwire.modelexpress.server.versions import Versions
from weightwire.protocol.routes import Status

Answer = Callable[[Any], Any]
_Require = Callable[[Caller, str], None]


def _needs(
    require: _Require, model_of: Callable[["Permits", Any], str | None]
) -> Callable[["Permits", Caller, Any, Answer], Any]:
    """A model of `None` is for a request that can only be refused."""

    def permit(permits: "Permits", caller: Caller, request: Any, answer: Answer) -> Any:
        if caller.name and (model := model_of(permits, request)) is not None:
            require(caller, model)
        return answer(request)

    return permit


_READ, _PUBLISH = Caller.require_read, Caller.require_publish


class Permits:
    """Has one method for each call of every service that needs a token."""

    def __init__(self, sources: Sources, versions: Versions) -> None:
        self._sources, self._versions = sources, versions

    def _model_of(self, uid: str) -> str | None:
        if not uid:
            return None
        if (record := self._versions.get(uid)) is None:
            raise Status(StatusCode.NOT_FOUND, f"There is no version {uid[:200]!r}")
        return record.version.model_name

    publish_metadata = _needs(_PUBLISH, lambda _, r: r.identity.model_name)
    update_status = _needs(_PUBLISH, lambda p, r: p._sources.model_of(r.mx_source_id, r.worker_id))

    create_weight_version = _needs(_PUBLISH, lambda _, r: r.model_name)
    get_weight_version = _needs(_READ, lambda p, r: p._model_of(r.uid))
    update_weight_version_state = _needs(_PUBLISH, lambda p, r: p._model_of(r.uid))
    delete_weight_version = update_weight_version_state
    create_weight_version_shard = _needs(_PUBLISH, lambda p, r: p._model_of(r.shard.version_id))
    list_weight_version_shards = _needs(_READ, lambda p, r: p._model_of(r.version_id))
    delete_weight_version_shard = _needs(_PUBLISH, lambda p, r: p._model_of(r.version_id))
    register_version_lease = list_weight_version_shards

    ensure_model_downloaded = _needs(_READ, lambda _, r: Asked.checked(r).model)
    list_model_files = stream_model_files = ensure_model_downloaded
    delete_model = _needs(_PUBLISH, lambda _, r: r.model_name)

    def list_sources(self, caller: Caller, request: Any, answer: Answer) -> Any:
        if model := request.identity.model_name or request.model_name_filter:
            caller.require_read(model)
        limit, request.limit = request.limit, 0
        refs = [ref for ref in answer(request).instances if caller.may_read(ref.model_name)]
        return p2p_pb2.ListSourcesResponse(instances=refs[: limit or None])

    def get_metadata(self, caller: Caller, request: Any, answer: Answer) -> Any:
        if (reply := answer(request)).found:
            caller.require_read(reply.identity.model_name)
        return reply

    def register_worker(self, caller: Caller, request: Any, answer: Answer) -> Any:
        is_generator = request.worker.role == refit_pb2.WORKER_ROLE_GENERATOR
        (_READ if is_generator else _PUBLISH)(caller, request.worker.model_name)
        return answer(request)

    def delete_version_lease(self, caller: Caller, request: Any, answer: Answer) -> Any:
        if (record := self._versions.get(request.version_id)) is not None:
            caller.require_read(record.version.model_name)
        return answer(request)

    def survey(self, caller: Caller, request: Any, answer: Answer) -> SurveyReply:
        reply = answer(request)
        return SurveyReply(
            sources=[each for each in reply.sources if caller.may_read(each.ref.model_name)],
            versions=[each for each in reply.versions if caller.may_read(each.version.model_name)],
        )

    def send_request(self, caller: Caller, request: Any, answer: Answer) -> Any:
        return answer(request)  # A ping.
