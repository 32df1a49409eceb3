"""What the coordinator signs with its token. Replicas share that, and so need no other state.

Time is cut into periods of half `grant_seconds`. A caller gets a model's keys for this period and
the next, so two callers always have one in common, and a right that is taken away lapses within
`grant_seconds`.
"""

import time
from collections.abc import Callable, Iterable
from functools import lru_cache

from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.access.rules import Rules
from weightwire.protocol import auth
from weightwire.protocol import coordinator_pb2 as pb

_model_key = lru_cache(maxsize=4096)(auth.model_key)
_drain_key = lru_cache(maxsize=4096)(auth.drain_key)


class Signer:
    def __init__(self, tokens: Callable[[], tuple[str, ...]], rules: Callable[[], Rules]) -> None:
        self._tokens, self._rules = tokens, rules

    def grants(self, caller: Caller, models: Iterable[str]) -> pb.Grants:
        tokens, length, now = self._tokens(), self._rules().grant_seconds / 2, time.time()
        ends = [(now // length + ahead) * length for ahead in (1, 2)]
        return pb.Grants(
            has_rules=True,
            owner=caller.name,
            drain_keys=[_drain_key(token, caller.name) for token in tokens if caller.name],
            grants=[
                pb.Grant(model=model, key=_model_key(token, model, end), seconds=end - now)
                for model in set(models)
                for token in tokens
                for end in ends
            ],
        )

    def seal(self, record: pb.Record) -> None:
        if record.stamp:
            record.seal = auth.seal(self._tokens()[0], _terms(record))

    def has_sealed(self, record: pb.Record) -> bool:
        terms = _terms(record)
        return any(auth.matches(record.seal, auth.seal(t, terms)) for t in self._tokens())


def _terms(record: pb.Record) -> bytes:
    """All but the size, which the first reader of several ranks corrects."""
    terms = pb.Record()
    terms.CopyFrom(record)
    terms.seal, terms.nbytes = b"", 0
    return terms.SerializeToString(deterministic=True)
