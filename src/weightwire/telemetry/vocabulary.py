"""The fixed sets of words that reports, logs and the labels of metrics share."""

from typing import Literal

Verb = Literal["publish", "pull", "load", "fetch", "seed", "stream", "apply", "save"]
Stage = Literal[
    "staging", "digests", "publication", "discovery", "handshake", "planning", "wire", "apply"
]
Outcome = Literal[
    "ok", "not_found", "unavailable", "unauthorized", "invalid", "failed", "cancelled"
]
Fallback = Literal["to_tcp", "to_storage", "source_failed", "no_coordinator", "slow_path"]
