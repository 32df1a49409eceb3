"""The secrets that one process has: its tokens, and the grants that the coordinator gave it.

A grant is a key for one model, which all who may read that model get for a few minutes. A reader
and a holder prove it to each other as they would the shared token.
"""

import re
import threading
import time
from collections.abc import Callable

from weightwire.errors import InvalidInput
from weightwire.protocol import auth
from weightwire.protocol.coordinator_pb2 import Grants
from weightwire.rotating import Rotating, parse_tokens, split_tokens
from weightwire.settings import Settings

_JWT = re.compile(r"eyJ[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)
_RUNNING_OUT_SECONDS = 5.0
_MAX_KEYS = 16  # Of one model.


def is_jwt(token: str) -> bool:
    return _JWT.fullmatch(token) is not None


def tokens_of(settings: Settings) -> Callable[[], tuple[str, ...]]:
    """Gives them as they are at each call. With none, the one token is empty."""
    if settings.token_file:
        return tokens_in(settings.token_file, "token_file")
    tokens = split_tokens(settings.token) if settings.token else ("",)
    return lambda: tokens


def tokens_in(path: str, setting: str) -> Callable[[], tuple[str, ...]]:
    try:
        file = Rotating(path, parse_tokens)
    except ValueError as error:
        raise InvalidInput(f"The setting {setting}={path!r} is invalid: {error}") from None
    return lambda: file.value


class Keyring:
    def __init__(self, settings: Settings) -> None:
        self.tokens = tokens_of(settings)
        self.owner = ""  # Whom the coordinator's rules take our token for, unless it is its own.
        self.is_granted = False  # The coordinator has rules.
        self._drain_keys: tuple[str, ...] = ()
        self._keys: dict[str, dict[str, float]] = {}
        self._lock = threading.Lock()
        self._headers: tuple[tuple[str, ...], tuple[tuple[str, str], ...]] = (), ()

    def headers(self) -> tuple[tuple[str, str], ...]:
        """For the coordinator. Only Kubernetes can check its tokens, so those go as they are."""
        if (tokens := self.tokens()) != self._headers[0]:
            header = auth.COORDINATOR_HEADER, ",".join(map(auth.coordinator_proof, tokens))
            if is_jwt(tokens[0]):
                header = "authorization", f"Bearer {tokens[0]}"
            self._headers = tokens, (header,)
        return self._headers[1]

    def to_read(self, model: str) -> tuple[str, ...]:
        """A token that rules limit counts only through its grants, which lapse when it does."""
        return (*(() if self.owner else self.tokens()), *self._granted(model, 0))

    def to_drain(self) -> tuple[str, ...]:
        return (*self.tokens(), *self._drain_keys)

    @property
    def signer(self) -> str:
        """Changes when the coordinator's token does, for one whom the rules limit."""
        return "".join(self._drain_keys[:1])

    def is_running_out(self, model: str) -> bool:
        return self.is_granted and not self._granted(model, _RUNNING_OUT_SECONDS)

    def learn(self, grants: Grants) -> None:
        now = time.monotonic()
        with self._lock:
            self.owner, self._drain_keys = grants.owner, tuple(grants.drain_keys)
            self.is_granted = grants.has_rules
            for grant in grants.grants:
                keys = self._keys.setdefault(grant.model, {})
                keys.pop(grant.key, None)
                keys[grant.key] = now + grant.seconds
            self._keys = {
                model: dict(live[-_MAX_KEYS:])
                for model, keys in self._keys.items()
                if (live := [(key, until) for key, until in keys.items() if until > now])
            }

    def _granted(self, model: str, lasting: float) -> list[str]:
        with self._lock:
            then = time.monotonic() + lasting
            return [key for key, until in self._keys.get(model, {}).items() if until > then]
