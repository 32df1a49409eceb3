"""The client of the coordinator's directory."""

import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, TypeVar

from weightwire.errors import Unavailable, WeightwireError
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.link import BRIEFLY, Link
from weightwire.protocol.names import MAX_ITEMS
from weightwire.protocol.routes import Service
from weightwire.settings import Settings

_CALLS = pb.DESCRIPTOR.services_by_name["Coordinator"]
SERVICE = Service(_CALLS.full_name, _CALLS, 16 << 20)
FIRST_FOLLOW_SECONDS = 5.0  # Until a reply to Follow has said how often to repeat it.

_GRANT_FRESH_SECONDS = 0.25
_GRANT_RETRY_SECONDS = 5.0
_T = TypeVar("_T")


class DirectoryClient(Link):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, SERVICE)
        self._renewing = threading.Lock()
        self._renewable_at: dict[str, float] = {}
        self._first_answered_at = float("inf")

    def call(self, method: str, request: Any, patience: float | None, wait: float = 0) -> Any:
        reply = super().call(method, request, patience, wait)
        self._first_answered_at = min(self._first_answered_at, time.monotonic())
        if "grants" in reply.DESCRIPTOR.fields_by_name and reply.HasField("grants"):
            self.keyring.learn(reply.grants)
        return reply

    def secrets_for(self, model: str) -> tuple[str, ...]:
        """What a reader proves to holders. It goes on with what it has if no more can be had."""
        if self.keyring.is_running_out(model):
            self.renew_grants(model)
        return self.keyring.to_read(model)

    def renew_grants(self, model: str) -> None:
        """Seldom, however often it is asked to, for strangers can make a holder ask."""
        with self._renewing:
            now = time.monotonic()
            self._renewable_at = {m: at for m, at in self._renewable_at.items() if at > now}
            if model not in self._renewable_at:
                try:
                    self.keyring.learn(super().call("Grant", pb.GrantRequest(model=model), 0))
                    rest = _GRANT_FRESH_SECONDS
                except WeightwireError:
                    rest = _GRANT_RETRY_SECONDS
                self._renewable_at[model] = time.monotonic() + rest

    def require_publish(self, model: str) -> None:
        """Before an act elsewhere that a refusal could not undo. Silence is no refusal."""
        with suppress(Unavailable):
            super().call("Grant", pb.GrantRequest(model=model, to_publish=True), 0)

    def announce(
        self, record: pb.Record, holder: pb.Holder | None, patience: float | None
    ) -> pb.AnnounceReply:
        request = pb.AnnounceRequest(record=record, holder=holder)
        reply: pb.AnnounceReply = self.call("Announce", request, patience)
        if reply.outcome not in pb.AnnounceReply.Outcome.values():
            raise Unavailable(
                f"The coordinator gave an answer of a later release (outcome {reply.outcome}): "
                "upgrade weightwire here"
            )
        return reply

    def heartbeat(
        self, claims: Sequence[pb.Claim], load: float | None, followers: Sequence[pb.Follower] = ()
    ) -> pb.HeartbeatReply:
        reply = pb.HeartbeatReply()
        for some, theirs in zip_longest(_batches(claims), _batches(followers)):
            request = pb.HeartbeatRequest(claims=some, load=load, followers=theirs)
            reply.MergeFrom(self.call("Heartbeat", request, None))
        return reply

    def join(self, request: pb.JoinRequest, patience: float | None) -> pb.JoinReply:
        reply: pb.JoinReply = self.call("Join", request, patience)
        return reply

    def leave(self, claim: pb.Claim) -> None:
        self.call("Leave", claim, 0)

    def withdraw(self, claims: Sequence[pb.Claim], patience: float) -> None:
        for some in _batches(claims):
            self.call("Withdraw", pb.WithdrawRequest(claims=some), min(patience, BRIEFLY))

    def retire(self, model: str, version: str, patience: float | None) -> None:
        request = pb.RetireRequest(model=model, version=version, request_id=uuid.uuid4().hex)
        self.call("Retire", request, patience)

    def find(
        self,
        name: pb.Name,
        network: str,
        seen_tag: str,
        wait: float,
        patience: float | None,
        *,
        few: bool = False,
        follower: pb.Follower | None = None,
    ) -> pb.FindReply:
        request = pb.FindRequest(
            name=name, network=network, seen_tag=seen_tag, few=few, follower=follower
        )
        reply: pb.FindReply = self.call("Find", request, patience, wait)
        return reply

    def next(
        self, model: str, after: str, after_stamp: int, wait: float, patience: float | None
    ) -> pb.NextReply:
        request = pb.NextRequest(model=model, after=after, after_stamp=after_stamp)
        reply: pb.NextReply = self.call("Next", request, patience, wait)
        return reply

    def list(self, model: str, patience: float | None) -> Sequence[pb.Version]:
        reply: pb.ListReply = self.call("List", pb.ListRequest(model=model), patience)
        return reply.versions

    def follow(self, followers: Sequence[pb.Follower]) -> pb.FollowReply:
        reply = pb.FollowReply()
        for some in _batches(followers):
            reply = self.call("Follow", pb.FollowRequest(followers=some), 0)
        return reply

    def tally(self, request: pb.TallyRequest, wait: float) -> pb.TallyReply:
        request.connected_seconds = max(time.monotonic() - self._first_answered_at, 0)
        reply: pb.TallyReply = self.call("Tally", request, wait, wait)
        return reply

    def consult(self, request: pb.ConsultRequest, wait: float) -> pb.ConsultReply:
        reply: pb.ConsultReply = self.call("Consult", request, None, max(wait, 0))
        return reply

    def post(self, request: pb.PostRequest) -> None:
        self.call("Post", request, None)


def _batches(items: Sequence[_T]) -> list[Sequence[_T]]:
    return [items[at : at + MAX_ITEMS] for at in range(0, len(items), MAX_ITEMS)]
