"""From the headers of a call, over gRPC or HTTP, to its caller."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from grpc import StatusCode

from weightwire.coordinator.access.callers import ALMIGHTY, Caller
from weightwire.coordinator.access.rules import Rules, rules_of
from weightwire.coordinator.access.token_reviews import TokenReviews
from weightwire.errors import InvalidInput
from weightwire.protocol import auth
from weightwire.protocol.keyring import is_jwt, tokens_of
from weightwire.protocol.names import matches_any
from weightwire.protocol.routes import Status
from weightwire.rotating import MAX_TOKENS, Latest
from weightwire.settings import Settings

Headers = Iterable[tuple[str, str | bytes]]
"""With names in lower case."""


class _Known(NamedTuple):
    rules: Rules | None
    # By a hash of the proof, so that the time of a look-up says nothing of any proof.
    callers: dict[bytes, Caller]


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self.tokens, self.rules = tokens_of(settings), rules_of(settings)
        self._is_open, self._reviews = not settings.token, TokenReviews()
        if self.rules is not None and self._is_open:
            raise InvalidInput(
                "Rules need the coordinator to have a token of its own, from which it makes "
                "grants: set `token` (WEIGHTWIRE_TOKEN) or `token_file`, the same on every replica"
            )
        if self.rules is not None and self.rules().audiences:
            self._reviews.connect()
        self._known = Latest(self._survey)

    def identify(self, headers: Headers) -> Caller:
        """Takes proofs, or a token as `Bearer` or as the password of `Basic`. Raises `Status`."""
        if self._is_open:
            return ALMIGHTY
        given, known = dict(headers), self._known.value
        proofs = str(given.get(auth.COORDINATOR_HEADER, "")).split(",")[:MAX_TOKENS]
        if token := auth.token_in(str(given.get("authorization", ""))):
            proofs.append(auth.coordinator_proof(token))
        for proof in proofs:
            if (caller := known.callers.get(_hashed(proof))) is not None:
                return caller
        if known.rules is not None and known.rules.audiences and is_jwt(token):
            return self._account(token, known.rules)
        raise Status(StatusCode.UNAUTHENTICATED, "The token is missing or wrong")

    def close(self) -> None:
        self._reviews.close()

    def _account(self, token: str, rules: Rules) -> Caller:
        account = self._reviews.account_of(token, rules.audiences, rules.review_seconds)
        name = f"The service account {account!r}"
        if rights := [rule.rights for rule in rules.rules if matches_any(account, rule.accounts)]:
            return Caller.with_rights_of(name, rights)
        raise Status(
            StatusCode.PERMISSION_DENIED, f"{name} has no rule: add it to `service_accounts`"
        )

    def _survey(self) -> _Known:
        tokens, rules = self.tokens(), self.rules() if self.rules else None
        rights = defaultdict(list)
        for rule in rules.rules if rules else ():
            for token in rule.tokens.value if rule.tokens else ():
                rights[token].append(rule.rights)
        callers = {token: Caller.with_rights_of(r[0].name, r) for token, r in rights.items()}
        callers |= dict.fromkeys(tokens, ALMIGHTY)
        by_proof = {_hashed(auth.coordinator_proof(token)): c for token, c in callers.items()}
        return _Known(rules, by_proof)


def _hashed(proof: str) -> bytes:
    return hashlib.sha256(proof.encode(errors="replace")).digest()
