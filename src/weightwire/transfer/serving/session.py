"""The holder's answers to one admitted reader.

This runs beside a trainer or an engine that keeps the GIL busy, where each release of the GIL costs
5 ms. So answering for whole blocks of plain tensors only slices tables that already exist.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from weightwire.layout.columns import Ints, ints
from weightwire.layout.slices import Selection, Slices, count_of
from weightwire.memory import driver, gil, syscalls
from weightwire.memory.buffers import BufferPool, NoFreeBuffer
from weightwire.memory.cutting import cut, digest_again
from weightwire.memory.device_buffers import CannotShare, DevicePools
from weightwire.memory.digests import KINDS, SUM64, Digests
from weightwire.memory.mapped import CutShort
from weightwire.memory.window import Window, open_gpu_window, open_window
from weightwire.protocol import greeting, selections
from weightwire.protocol.keyring import Keyring
from weightwire.protocol.names import show
from weightwire.protocol.peer_pb2 import Data, Patches, Refusal, Reply, Request
from weightwire.settings import Settings
from weightwire.telemetry import metrics
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.serving.relay import Relay
from weightwire.transport.base import Transport
from weightwire.transport.channel import Channel, LinkError

if TYPE_CHECKING:
    from weightwire.transfer.origins.helper_service import HelperService

log = logging.getLogger(__name__)

WAIT_SECONDS = 0.1  # After this a reader hears "not yet", and so knows that we are alive.
_MAX_IDLE_CONNECTIONS = 256  # Each has a thread.


@dataclass(frozen=True)
class HolderContext:
    """What all the sessions of one holder share."""

    settings: Settings
    keyring: Keyring
    renew_grants: Callable[[str], None]
    offers: Mapping[str, Offer]
    relays: Mapping[str, Relay]  # The pulls under way, even those that have no offer yet.
    helper_services: Mapping[str, "HelperService"]
    transports: Mapping[str, Transport]
    pool: BufferPool
    gpu_pools: DevicePools
    withdraw: Callable[[Sequence[Offer]], None]
    load: Callable[[], float | None]
    idle_places: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(_MAX_IDLE_CONNECTIONS)
    )


class Refuse(Exception):
    def __init__(self, reason: Refusal.Reason, detail: str, owner: str = "") -> None:
        self.refusal = Refusal(reason=reason, detail=detail, owner=owner)


@dataclass
class Session:
    channel: Channel
    context: HolderContext
    offer: Offer
    transport: Transport
    waited: float = 0

    @property
    def takes_long_pieces(self) -> bool:
        regions = self.offer.memory.placement.regions
        return self.transport.one_sided and regions.needs_no_buffer(reach_devices=self._reaches)

    @property
    def max_gpu_piece_bytes(self) -> int:
        placement = self.offer.memory.placement
        if not self.transport.shares_gpu_buffers or self.offer.memory.sole_device is None:
            return 0
        gpu = placement.devices[0]
        if not placement.regions.all_contiguous or not driver.owns(gpu, int(placement.runs[0, 0])):
            return 0
        return self.context.gpu_pools.on(gpu).slot_bytes

    @property
    def _reaches(self) -> bool:
        """xxh3 needs the bytes in host memory, so from a device they need a buffer anyway."""
        memory = self.offer.memory
        is_direct = self.transport.reaches_devices and memory.placement.digest_kind == SUM64
        return is_direct and memory.is_reachable

    def answer(self, request: Request) -> None:
        kind = request.WhichOneof("kind")
        try:
            if kind == "manifest":
                self._send_manifest(request.manifest)
            elif kind == "vouch":
                self._vouch()
            elif kind in ("read", "digest", "verify", "expect", "patch"):
                selection = selections.decode(getattr(request, kind), self.offer.memory.manifest)
                if not self._is_verified(selection):
                    self.channel.send(Reply(not_yet=self.offer.progress()))
                elif kind == "digest":
                    self._digest(selection, request.digest_kind)
                elif kind == "read":
                    self._read(selection, request)
                elif kind == "patch":
                    with gil.in_short_turns():
                        self._patch(selection, request.densest)
                elif kind == "verify":
                    self._verify(selection)
                else:
                    self.channel.send(Reply(ready=True))
            else:
                raise ValueError("it is of a kind that this holder does not know")
        except NoFreeBuffer:
            self.channel.send(Reply(not_yet=self.offer.progress()))
        except CutShort:
            raise self._withdraw("a file was cut short") from None
        except ValueError as error:
            raise Refuse(Refusal.UNSUPPORTED, f"it cannot answer the request, as {error}") from None

    def _is_verified(self, selection: Selection) -> bool:
        if (relay := self.offer.relay) is None or relay.complete:
            self.waited = 0
            return True
        began = time.monotonic()
        verified = relay.wait_for(self._blocks_under(selection), WAIT_SECONDS)
        self.waited = time.monotonic() - began
        return verified

    def _blocks_under(self, selection: Selection) -> Ints | slice:
        if isinstance(selection, Slices):
            return selection.blocks_cut_from(self.offer.memory.manifest)
        return selection

    def _send_manifest(self, digest: bytes) -> None:
        for manifest in (self.offer.memory.manifest, self.offer.catalog):
            if manifest is not None and manifest.digest == digest:
                return self.channel.send(Reply(manifest=manifest.encoded))
        raise ValueError("it names an unknown manifest")

    def _read(self, selection: Selection, request: Request) -> None:
        if isinstance(selection, Slices) or not self.offer.memory.placement.regions.plain:
            self._require_allocated(selection)
        with ExitStack() as stack:
            try:
                window = self._open(stack, selection, request.on_gpu)
            except CannotShare as error:
                data = Data(why_not_on_gpu=str(error), progress=self.offer.progress())
                return self.channel.send(Reply(data=data))
            digests = self._gather(selection, window)
            lent = self.transport.one_sided and window.buffer is not None
            data = Data(
                digests=digests.tobytes(),
                lent=lent,
                progress=self.offer.progress(),
                waited_seconds=self.waited,
            )
            try:
                self.transport.expect_reader(request.reader, window.memory)
                self.transport.send(self.channel, data, window)
            except LinkError as error:
                if error.lasting:
                    raise Refuse(Refusal.UNSUPPORTED, f"on its side {error}") from None
                self._require_allocated(selection)  # The kernel refuses to send freed memory.
                raise
            metrics.served_bytes.add(self.transport.name, amount=syscalls.total(window.runs))
            if lent:
                self.channel.receive(Request, greeting.MAX_OPEN_BYTES)

    def _patch(self, selection: Selection, densest: float) -> None:
        if not densest >= 0:
            raise ValueError("it names no share of a block")
        held, count = self.offer.patches, count_of(selection)
        patches = [None] * count if held is None else held.of(selection, densest)
        lengths = ints([-1 if patch is None else len(patch) for patch in patches])
        digests = np.zeros(count, dtype=np.uint64)
        if not isinstance(selection, Slices):
            digests = self.offer.digests[selection]
        elif len((some := selection.take(lengths >= 0)).row):
            self._require_allocated(some)
            with ExitStack() as stack:
                digests[lengths >= 0] = self._gather(some, self._open(stack, some, False))
        progress = self.offer.progress()
        head = Patches(lengths=lengths.tobytes(), digests=digests.tobytes(), progress=progress)
        body = np.frombuffer(b"".join(filter(None, patches)), dtype=np.uint8)
        runs = ints([(body.ctypes.data, len(body))])[: bool(len(body))]
        self.transport.send_with(self.channel, Reply(patches=head), runs)
        metrics.served_bytes.add(self.transport.name, amount=len(body))

    def _open(self, stack: ExitStack, selection: Selection, on_gpu: bool) -> Window:
        memory, transport, context = self.offer.memory, self.transport, self.context
        if on_gpu and memory.placement.digest_kind == SUM64 and transport.shares_gpu_buffers:
            window = stack.enter_context(open_gpu_window(memory, selection, context.gpu_pools))
            if window is not None:
                return window
        reach, sliced = self._reaches, isinstance(selection, Slices)
        opening = open_window(
            memory, selection, context.pool, reach_devices=reach, to_digest=sliced
        )
        return stack.enter_context(opening)

    def _vouch(self) -> None:
        if (relay := self.offer.relay) is None or relay.accepted.wait(WAIT_SECONDS):
            self.channel.send(Reply(ready=True))
        else:
            self.channel.send(Reply(not_yet=relay.progress()))

    def _digest(self, selection: Selection, kind: str) -> None:
        if kind not in KINDS:
            raise ValueError("it names an unknown kind of digest")
        if isinstance(selection, Slices) or kind != self.offer.memory.placement.digest_kind:
            self._require_allocated(selection)
            with (
                open_window(
                    self.offer.memory, selection, self.context.pool, to_digest=True
                ) as window,
                self.offer.touching(),
            ):
                window.gather()
                digests = window.digests(kind)
            self._require_unchanged(selection)
        else:
            digests = self.offer.digests[selection]
        self.channel.send(Reply(data=Data(digests=digests.tobytes())))

    def _verify(self, selection: Selection) -> None:
        self._require_allocated(selection)
        self._require_unchanged(selection)
        # Perhaps the reader got pages that were registered, and then replaced under their address.
        self.transport.start_afresh(serving=True)
        self.channel.send(Reply(intact=True))

    def _gather(self, selection: Selection, window: Window) -> Digests:
        if not isinstance(selection, Slices):
            if window.buffer is not None:
                with self.offer.touching():
                    window.gather()
            return self.offer.digests[selection]
        with self.offer.touching():
            digests, blocks, now = cut(window, selection, self.offer.memory.placement.digest_kind)
        self._require_same(blocks, now)
        return digests

    def _require_allocated(self, selection: Selection) -> None:
        """Touching freed memory from here would kill the whole process."""
        memory = self.offer.memory
        rows = (
            selection.row
            if isinstance(selection, Slices)
            else memory.manifest.blocks.row[selection]
        )
        if not memory.still_allocated(rows):
            raise self._withdraw(
                "a file was cut short" if memory.is_mapped else "a tensor's storage was freed"
            )

    def _require_unchanged(self, selection: Selection) -> None:
        blocks = np.r_[self._blocks_under(selection)]
        with self.offer.touching():
            now = digest_again(self.offer.memory, blocks)
        self._require_same(blocks, now)

    def _require_same(self, blocks: Ints, now: Digests) -> None:
        manifest = self.offer.memory.manifest
        if len(changed := blocks[now != self.offer.digests[blocks]]):
            raise self._withdraw(f"{manifest.names[manifest.blocks.row[changed[0]]]!r} was changed")

    def _withdraw(self, what: str) -> Refuse:
        earlier, self.offer.spoiled = self.offer.spoiled, f"{what} while it was held"
        if self.offer.admitting and not earlier:  # Several lanes may find it at once.
            metrics.spoiled_holdings.add()
        if self.offer.admitting:
            log.error(
                "Withdrawing %s: %s while it was held. Call release() before changing tensors.",
                show(self.offer.record.name),
                what,
            )
            self.context.withdraw([self.offer])
        return Refuse(Refusal.CHANGED, self.offer.spoiled)
