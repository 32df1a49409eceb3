"""Proofs of a token or a grant, and the keys that come of the coordinator's token.

Each purpose has its own proof, so that one overheard on the way to the coordinator opens no holder,
and a reader's cannot be played back as a holder's.
"""

import base64
import hmac
from collections.abc import Iterable

COORDINATOR_HEADER = "weightwire-proof"


def coordinator_proof(token: str) -> str:
    return _proof(token, b"coordinator").hex()


def reader_proof(token: str, holder_nonce: bytes, reader_nonce: bytes) -> bytes:
    return _proof(token, b"reader" + holder_nonce + reader_nonce)


def holder_proof(token: str, holder_nonce: bytes, reader_nonce: bytes) -> bytes:
    return _proof(token, b"holder" + holder_nonce + reader_nonce)


def leader_proof(token: str, follower_nonce: bytes, leader_nonce: bytes) -> bytes:
    """Between two commands: the one with `--peer` leads, and the one with `--listen` follows."""
    return _proof(token, b"leader" + follower_nonce + leader_nonce)


def follower_proof(token: str, follower_nonce: bytes, leader_nonce: bytes) -> bytes:
    return _proof(token, b"follower" + follower_nonce + leader_nonce)


def model_key(token: str, model: str, until: float) -> str:
    return _proof(token, f"model {until:.3f} {model}".encode()).hex()


def drain_key(token: str, owner: str) -> str:
    return _proof(token, f"drain {owner}".encode()).hex()


def seal(token: str, terms: bytes) -> bytes:
    return _proof(token, b"seal" + terms)


def token_in(authorization: str) -> str:
    """From that header. A browser sends it as the password of `Basic`, with any user."""
    scheme, _, rest = authorization.partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(rest).decode().partition(":")[2].strip()
        except ValueError:
            return ""
    return rest.strip() if scheme.lower() == "bearer" else ""


def bears_one_of(authorization: str, tokens: Iterable[str]) -> bool:
    """Compares proofs, which have one length whatever the tokens'."""
    given = coordinator_proof(token_in(authorization)).encode()
    return any(matches(given, coordinator_proof(token).encode()) for token in tokens)


def matches(given: bytes, expected: bytes) -> bool:
    return hmac.compare_digest(given, expected)


def _proof(token: str, message: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), b"weightwire " + message, "sha256")
