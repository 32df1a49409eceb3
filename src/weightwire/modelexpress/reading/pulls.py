"""The two pulls. Each pins its outside source, and leaves the rest to the ordinary one."""

import logging
import time
from dataclasses import replace

from weightwire.errors import (
    LayoutMismatch,
    NotFound,
    TransferFailed,
    Unavailable,
    WeightwireError,
    first_few,
)
from weightwire.memory.base import Memory
from weightwire.modelexpress.protocol.identity import source_id
from weightwire.modelexpress.protocol.p2p_pb2 import SourceIdentity
from weightwire.modelexpress.reading.replica import Candidate, Met, Replica, candidates, meeting
from weightwire.modelexpress.reading.trainer import await_ready, is_our_own, leased
from weightwire.protocol.names import checked_name, show
from weightwire.telemetry import Operation, printable
from weightwire.transfer.contents import claims
from weightwire.transfer.contents.given import inspect
from weightwire.transfer.holding import Holding
from weightwire.transfer.node import Node
from weightwire.transfer.origins.outside import Outside
from weightwire.transfer.reading.dialer import pause_after
from weightwire.transfer.verbs.pull import pull
from weightwire.transfer.verbs.pull_job import Options
from weightwire.transport.channel import LinkError

log = logging.getLogger(__name__)

_PLAIN_DTYPES = ("float32", "float16", "bfloat16")


def pull_version(node: Node, uid: str, into: object, options: Options, clock: Operation) -> Holding:
    memory = None if into is None else inspect(into, writable=True).memory
    began, version = time.monotonic(), await_ready(node, uid, options.timeout)
    if is_our_own(node, version):
        clock.facts |= {"model": version.model_name, "version": uid}
        return pull(node, checked_name(version.model_name, uid), None, into, options, clock)
    left = options.timeout - (time.monotonic() - began)
    with leased(node, version, left, _serving(memory)) as outside:
        return _pull(node, outside, into, options, clock)


def pull_replica(
    node: Node,
    identity: SourceIdentity,
    rank: int,
    service: str,
    into: object,
    options: Options,
    clock: Operation,
) -> Holding:
    """Tries one source after another, each from the start."""
    attempt = _Attempts(node, identity, rank, into, options, clock)
    deadline, rounds = time.monotonic() + options.timeout, 1
    while True:
        left = deadline - time.monotonic()
        found = [Candidate("", service)] if service else candidates(node, identity, rank, left)
        due = [each for each in found if str(each) not in attempt.ruled_out]
        for candidate in due:
            if (holding := attempt.at(candidate)) is not None:
                return holding
        is_hopeless = attempt.failure is not None and attempt.ruled_out >= set(map(str, found))
        if is_hopeless or (left := deadline - time.monotonic()) <= 0:
            raise attempt.explain()
        time.sleep(min(pause_after(rounds, node.settings), left))
        node.require_open()
        rounds += 1


class _Attempts:
    def __init__(
        self,
        node: Node,
        identity: SourceIdentity,
        rank: int,
        into: object,
        options: Options,
        clock: Operation,
    ) -> None:
        self._node, self._identity, self._rank = node, identity, rank
        self._options, self._clock = options, clock
        self._named, self._kinds, memory = None, set[str](), None
        if into is not None:
            from weightwire.modelexpress.protocol.naming import refuse_gaps, stock_named

            self._named = stock_named(into)
            refuse_gaps(into)
            self._kinds = {tensor.device.type for tensor in self._named.values()}
            memory = inspect(self._named, writable=True).memory
        self.ruled_out = _serving(memory)
        self.failure: WeightwireError | None = None
        self._stories: dict[str, str] = {}
        self._dirty = False

    def at(self, candidate: Candidate) -> Holding | None:
        self._clock.switch("handshake")
        who, patience = str(candidate), self._options.timeout
        try:
            with meeting(self._node, self._identity, self._rank, candidate, patience) as met:
                holding = self._read(met)
        except LinkError as error:
            self._stories[who] = str(error)
            if error.lasting and not candidate.service:  # The next dial may reach another pod.
                self.ruled_out.add(who)
                self.failure = self.failure or Unavailable()
        except (LayoutMismatch, Unavailable, TransferFailed) as error:
            self._stories[who], self.failure = str(error), type(error)(str(error))
            self._dirty |= isinstance(error, TransferFailed) and error.dirty
            self.ruled_out.add(who)
        else:
            passed = [
                printable(f"{who} was passed over: {why}") for who, why in self._stories.items()
            ]
            holding.report = replace(holding.report, fallbacks=(*passed, *holding.report.fallbacks))
            return holding
        self._clock.switch("discovery")
        return None

    def explain(self) -> WeightwireError:
        wanted = f"rank {self._rank} of {self._identity.model_name!r} ({source_id(self._identity)})"
        if not self._stories:
            return NotFound(
                f"No other ModelExpress source is ready as {wanted} after "
                f"{self._options.timeout:g} s: compare the id with those in `weightwire status`, "
                "for every field of the identity counts"
            )
        stories = [f"{who}: {why}" for who, why in self._stories.items()]
        why = printable(f"No source can supply {wanted}: {first_few(stories, separator='; ')}")
        if self._dirty:
            return TransferFailed(f"{why}. The destination is partly written", True)
        return LayoutMismatch(why) if isinstance(self.failure, LayoutMismatch) else Unavailable(why)

    def _read(self, met: Met) -> Holding:
        identity, into = self._identity, None
        if self._named is not None:
            from weightwire.modelexpress.protocol.naming import match

            # Kernels repack quantized weights, each accelerator in its own way.
            is_portable = not identity.quantization and identity.dtype.lower() in _PLAIN_DTYPES
            if met.accelerator not in self._kinds and not is_portable:
                raise LayoutMismatch(
                    f"Its weights are for {met.accelerator[:40]!r}: only unquantized float32, "
                    "float16 and bfloat16 ones suit another kind of device"
                )
            into, table = match(self._named, met.table)
            met = met._replace(table=table)
        replica = Replica(self._node, identity, met)
        return _pull(self._node, replica, into, self._options, self._clock)


def _pull(
    node: Node, outside: Outside, into: object, options: Options, clock: Operation
) -> Holding:
    name = outside.record.name
    clock.facts |= {"model": name.model, "version": name.version}
    holding = pull(node, name, outside, into, options, clock)
    if holding._offer is not None and holding._offer.lost_name:
        log.warning("Not serving %s, for other bytes are held under that name.", show(name))
    return holding


def _serving(memory: Memory | None) -> set[str]:
    """The worker ids under which this process offers that memory. A pull would end them."""
    return set() if memory is None else {offer.id for offer in claims.offers_over(memory)}
