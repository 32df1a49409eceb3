"""What each call of the directory needs under rules, and the grants that go back with it.

Reading a version includes holding it for others. Bringing one into being takes the right to
publish. A record that the coordinator has sealed is no such act, so readers can bring it back to a
store that has lost it.
"""

from collections.abc import Callable, MutableSequence
from typing import TypeVar

from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.access.grants import Signer
from weightwire.coordinator.directory import Directory
from weightwire.protocol import coordinator_pb2 as pb

_T = TypeVar("_T")
_Q = TypeVar("_Q")
_R = TypeVar("_R")
Answer = Callable[[_Q], _R]


class Permits:
    """Has one method for each call of the Coordinator service, which gets the directory's."""

    def __init__(self, directory: Directory, signer: Signer) -> None:
        self._directory, self._signer = directory, signer

    def announce(
        self,
        caller: Caller,
        request: pb.AnnounceRequest,
        answer: Answer[pb.AnnounceRequest, pb.AnnounceReply],
    ) -> pb.AnnounceReply:
        model = request.record.name.model
        caller.require_read(model)
        if not caller.may_publish(model) and not self._is_published(request):
            caller.require_publish(model)
        request.record.ClearField("seal")
        reply = answer(request)
        self._signer.seal(reply.record)
        reply.grants.CopyFrom(self._signer.grants(caller, [model]))
        return reply

    def heartbeat(
        self,
        caller: Caller,
        request: pb.HeartbeatRequest,
        answer: Answer[pb.HeartbeatRequest, pb.HeartbeatReply],
    ) -> pb.HeartbeatReply:
        _keep_readable(caller, request.claims, lambda claim: claim.name.model)
        for at in reversed(range(len(request.followers))):
            if not caller.may_read(request.followers[at].model):
                del request.followers[at]
        reply = answer(request)
        reply.grants.CopyFrom(self._signer.grants(caller, (c.name.model for c in request.claims)))
        return reply

    def withdraw(
        self, caller: Caller, request: pb.WithdrawRequest, answer: Answer[pb.WithdrawRequest, _R]
    ) -> _R:
        _keep_readable(caller, request.claims, lambda claim: claim.name.model)
        return answer(request)

    def retire(
        self, caller: Caller, request: pb.RetireRequest, answer: Answer[pb.RetireRequest, _R]
    ) -> _R:
        caller.require_publish(request.model)
        return answer(request)

    def find(
        self, caller: Caller, request: pb.FindRequest, answer: Answer[pb.FindRequest, pb.FindReply]
    ) -> pb.FindReply:
        caller.require_read(request.name.model)
        reply = answer(request)
        self._signer.seal(reply.version.record)
        reply.grants.CopyFrom(self._signer.grants(caller, [request.name.model]))
        return reply

    def join(
        self, caller: Caller, request: pb.JoinRequest, answer: Answer[pb.JoinRequest, pb.JoinReply]
    ) -> pb.JoinReply:
        caller.require_read(request.name.model)
        reply = answer(request)
        reply.grants.CopyFrom(self._signer.grants(caller, [request.name.model]))
        return reply

    def leave(self, caller: Caller, request: pb.Claim, answer: Answer[pb.Claim, _R]) -> _R:
        caller.require_read(request.name.model)
        return answer(request)

    def next(
        self, caller: Caller, request: pb.NextRequest, answer: Answer[pb.NextRequest, _R]
    ) -> _R:
        caller.require_read(request.model)
        return answer(request)

    def list(
        self, caller: Caller, request: pb.ListRequest, answer: Answer[pb.ListRequest, pb.ListReply]
    ) -> pb.ListReply:
        if request.model:
            caller.require_read(request.model)
        versions = answer(request).versions
        return pb.ListReply(versions=[v for v in versions if caller.may_read(v.record.name.model)])

    def follow(
        self, caller: Caller, request: pb.FollowRequest, answer: Answer[pb.FollowRequest, _R]
    ) -> _R:
        _keep_readable(caller, request.followers, lambda follower: follower.model)
        return answer(request)

    def tally(
        self, caller: Caller, request: pb.TallyRequest, answer: Answer[pb.TallyRequest, _R]
    ) -> _R:
        caller.require_read(request.claim.name.model)
        return answer(request)

    def consult(
        self,
        caller: Caller,
        request: pb.ConsultRequest,
        answer: Answer[pb.ConsultRequest, pb.ConsultReply],
    ) -> pb.ConsultReply:
        caller.require_read(model := _model_of(request))
        if caller.may_publish(model):
            return answer(request)
        request.since = 0  # It could not end a turn, so it sees the last note and asks for itself.
        return pb.ConsultReply(text=answer(request).text, failed=True)

    def post(
        self, caller: Caller, request: pb.PostRequest, answer: Answer[pb.PostRequest, _R]
    ) -> _R:
        caller.require_publish(_model_of(request))  # A note says which commit a branch is.
        return answer(request)

    def grant(
        self, caller: Caller, request: pb.GrantRequest, answer: Answer[pb.GrantRequest, pb.Grants]
    ) -> pb.Grants:
        (caller.require_publish if request.to_publish else caller.require_read)(request.model)
        answer(request)
        return self._signer.grants(caller, [request.model])

    def _is_published(self, request: pb.AnnounceRequest) -> bool:
        """Bytes that are listed already, from an archive say, are offered under that record."""
        offered = request.record
        if request.holder.HasField("rank"):
            return False
        if self._signer.has_sealed(offered):
            return True
        listed = self._directory.record(offered.name)
        if listed is None or listed.content != offered.content:
            return False
        offered.CopyFrom(listed)
        return True


def _keep_readable(caller: Caller, items: MutableSequence[_T], model: Callable[[_T], str]) -> None:
    """One right that is taken away must not cost a client its other models."""
    denied = [at for at, item in enumerate(items) if not caller.may_read(model(item))]
    if items and len(denied) == len(items):
        caller.require_read(model(items[0]))
    for at in reversed(denied):
        del items[at]


def _model_of(request: pb.ConsultRequest | pb.PostRequest) -> str:
    return "".join(request.topic[1:2])
