"""Asking Kubernetes whose token it is. With no answer, it is nobody's."""

import base64
import hashlib
import logging
import math
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from cachetools import TLRUCache
from grpc import StatusCode

from weightwire.coordinator.stores.kubernetes_api import api_client
from weightwire.documents import parse_json
from weightwire.errors import InvalidInput
from weightwire.protocol.routes import Status
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

_PREFIX = "system:serviceaccount:"
_REFUSAL_SECONDS = 5.0
_ANSWER_SECONDS = 3.0
_MAX_AT_ONCE = 8
_MAX_WAITING = 1024  # Each has a thread, which strangers must not take from those who are known.
_MAX_VERDICTS = 1 << 16
_COMPLAINT_SECONDS = 60.0


class _Verdict(NamedTuple):
    account: str
    why_not: str
    seconds: float


class TokenReviews:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._asking = threading.Semaphore(_MAX_AT_ONCE)
        self._waiting = threading.Semaphore(_MAX_WAITING)
        self._verdicts: TLRUCache[object, _Verdict] = TLRUCache(
            _MAX_VERDICTS, lambda _, verdict, now: now + verdict.seconds
        )
        self._client: Any = None
        self._complained_at = -math.inf

    def connect(self) -> Any:
        with self._lock:
            self._client = self._client or api_client()
            return self._client

    def close(self) -> None:
        if self._client is not None:
            self._client.close()

    def account_of(self, token: str, audiences: Sequence[str], seconds: float) -> str:
        """As NAMESPACE:NAME. The answer is kept for `seconds`, or until the token expires."""
        key = hashlib.sha256(token.encode()).digest(), tuple(audiences)
        if (verdict := self._recall(key)) is None:
            if not self._waiting.acquire(blocking=False):
                raise self._outage("too many tokens await it")
            try:
                verdict = self._in_turn(key, token, audiences, seconds)
            finally:
                self._waiting.release()
        if not verdict.account:
            raise Status(StatusCode.UNAUTHENTICATED, f"Kubernetes says: {verdict.why_not}")
        return verdict.account

    def _recall(self, key: object) -> _Verdict | None:
        with self._lock:
            return self._verdicts.get(key)

    def _in_turn(self, key: object, token: str, audiences: Sequence[str], keep: float) -> _Verdict:
        if not self._asking.acquire(timeout=_ANSWER_SECONDS):
            raise self._outage("too many tokens await it")
        try:
            # The ranks of a pod start together, with one token.
            if (verdict := self._recall(key)) is None:
                verdict = _verdict(self._ask(token, audiences), token, audiences, keep)
                with self._lock:
                    self._verdicts[key] = verdict
            return verdict
        finally:
            self._asking.release()

    def _ask(self, token: str, audiences: Sequence[str]) -> Any:
        try:
            connection = self.connect()
        except InvalidInput as error:
            raise self._outage(str(error)) from None
        from kubernetes import client
        from urllib3.exceptions import HTTPError

        spec = client.V1TokenReviewSpec(token=token, audiences=list(audiences))
        try:
            return (
                client.AuthenticationV1Api(connection)
                .create_token_review(
                    client.V1TokenReview(spec=spec),
                    _request_timeout=(_ANSWER_SECONDS, _ANSWER_SECONDS),
                )
                .status
            )
        except client.ApiException as error:
            advice = ", so let the coordinator create tokenreviews" * (error.status == 403)
            raise self._outage(f"it said {error.status} {error.reason}{advice}") from None
        except (HTTPError, OSError) as error:
            raise self._outage(f"it did not answer ({type(error).__name__})") from None

    def _outage(self, why: str) -> Status:
        message = f"The token was not reviewed by Kubernetes, and so is not accepted: {why}"
        if time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            log.error("%s.", printable(message))
        return Status(StatusCode.UNAVAILABLE, message)


def _verdict(status: Any, token: str, audiences: Sequence[str], keep: float) -> _Verdict:
    # Kubernetes itself allows a token a minute past its end.
    if (left := _expiry(token) - time.time()) <= 0:
        why_not = "the token has expired"
    elif not (status and status.authenticated):
        why_not = ((status and status.error) or "the token is not valid")[:300]
    elif set(status.audiences or ()).isdisjoint(audiences):
        why_not = f"the token is not for the audience {' or '.join(audiences)}"
    elif not (user := (status.user and status.user.username) or "").startswith(_PREFIX):
        why_not = "the token is not a service account's"
    else:
        return _Verdict(user.removeprefix(_PREFIX), "", min(keep, left))
    return _Verdict("", why_not, min(keep, _REFUSAL_SECONDS))


def _expiry(token: str) -> float:
    """Unverified, so it only ever shortens what Kubernetes allows."""
    try:
        return float(parse_json(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    except (ValueError, KeyError, TypeError, OverflowError):
        return math.inf
