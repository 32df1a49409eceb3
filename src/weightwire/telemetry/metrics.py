"""What the clients of one process count together. No label has a name that a user chose."""

import os
from typing import get_args

from weightwire.telemetry.series import Counts, Timings
from weightwire.telemetry.vocabulary import Fallback, Outcome, Stage, Verb

_BETWEEN_PEERS = ("tcp", "local", "nixl")
# Each operation's timings are 20 series in every rank, so only these have them before their use.
_USUAL = ("pull", "load")

received_bytes = Counts(
    "weightwire_received_bytes_total",
    "Bytes of tensors and files that arrived from sources.",
    transport=(*_BETWEEN_PEERS, "storage"),
)
served_bytes = Counts(
    "weightwire_served_bytes_total",
    "Bytes of tensors and files that were given to readers.",
    transport=_BETWEEN_PEERS,
)
operations = Counts(
    "weightwire_operations_total",
    "Operations that have ended.",
    operation=get_args(Verb),
    outcome=get_args(Outcome),
)
operation_seconds = Timings(
    "weightwire_operation_duration_seconds",
    "How long the operations that succeeded took.",
    (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
    "operation",
    _USUAL,
)
stage_seconds = Counts(
    "weightwire_stage_seconds_total",
    "The time of the operations that have ended, by stage.",
    operation=_USUAL,
    stage=get_args(Stage),
)
fallbacks = Counts(
    "weightwire_fallbacks_total",
    "Reads of a version that passed over a better source or transport.",
    reason=get_args(Fallback),
)
digest_failures = Counts(
    "weightwire_digest_failures_total",
    "Reads whose bytes did not match their digests, and were rejected.",
    transport=(*_BETWEEN_PEERS, "storage"),
)
spoiled_holdings = Counts(
    "weightwire_spoiled_holdings_total",
    "Holdings that were withdrawn because their memory was changed or freed.",
)

ALL: tuple[Counts | Timings, ...] = (
    received_bytes,
    served_bytes,
    operations,
    operation_seconds,
    stage_seconds,
    fallbacks,
    digest_failures,
    spoiled_holdings,
)


def _start_from_zero() -> None:
    for metric in ALL:
        metric.reset()


os.register_at_fork(after_in_child=_start_from_zero)
