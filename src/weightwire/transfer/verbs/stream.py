"""Streaming: one pull, whose destination is made a batch at a time and handed out as it fills."""

import contextvars
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from weightwire.errors import InvalidInput, LayoutMismatch, first_few
from weightwire.layout.blocks import batches
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import ints
from weightwire.layout.layers import layer_order
from weightwire.layout.ledger import Ledger
from weightwire.layout.manifest import Manifest
from weightwire.memory.digests import SUM64, XXH3
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import show
from weightwire.settings import parse_device
from weightwire.storage.reading.origin import Origin
from weightwire.transfer.node import Node
from weightwire.transfer.reading.fill import Fill
from weightwire.transfer.reading.lanes import read_missing
from weightwire.transfer.reading.sources import Sources
from weightwire.transfer.results import facts_of, failing_loudly, operation

if TYPE_CHECKING:
    import torch

_Named = tuple[str, "torch.Tensor"]
_BATCHES_PER_BUFFER = 4  # Two are alive at once, and the transports have the other half.


def stream(
    node: Node,
    name: Name,
    origin: Origin | None,
    names: object,
    device: object,
    timeout: float,
    accept: Callable[[Record], None] = lambda record: None,
) -> Iterator[_Named]:
    """Refuses bad arguments now, and does all else as it is iterated.

    `accept` sees the pinned record before any tensor is read, and may raise.
    """
    try:
        from weightwire.memory.fresh import device_named

        where = device_named(parse_device(device))
    except ImportError:
        raise InvalidInput("`stream` needs torch: install it with `pip install torch`") from None
    except ValueError as error:
        raise InvalidInput(f"device={device!r} is invalid: {error}") from None
    chosen = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if names is not None and (chosen is None or not all(isinstance(n, str) for n in chosen)):
        raise InvalidInput(f"`names` takes a list of tensors' names, not {repr(names)[:80]}")
    return _Stream(node, name, origin, where, accept).run(chosen, timeout)


class _Stream:
    def __init__(
        self,
        node: Node,
        name: Name,
        origin: Origin | None,
        device: "torch.device",
        accept: Callable[[Record], None],
    ) -> None:
        self._node, self._name, self._origin, self._device = node, name, origin, device
        self._accept, self._yielded = accept, False
        self._aliases: dict[str, list[str]] = {}

    def run(self, names: list[str] | None, timeout: float) -> Iterator[_Named]:
        # This ends with the last read, so a slow or absent caller delays no publisher after that.
        with ExitStack() as reading:
            try:
                last = yield from self._read(reading, names, timeout)
            except GeneratorExit:
                # The collector may drop a stream on any thread, even one that clean-up waits for.
                finish = partial(reading.pop_all().__exit__, GeneratorExit, GeneratorExit(), None)
                if not sys.is_finalizing():
                    threading.Thread(target=finish, name="weightwire-ahead", daemon=True).start()
                raise
        yield from self._hand_out(last)

    def _read(
        self, reading: ExitStack, names: list[str] | None, timeout: float
    ) -> Generator[_Named, None, list[_Named]]:
        """Yields all batches but the last, which it returns."""
        node, name = self._node, self._name
        clock = reading.enter_context(operation("stream", "discovery", name))
        reading.enter_context(node.following.wanting(name))
        sources = reading.enter_context(Sources(node, name, self._origin, timeout, clock))
        ledger, ahead = self._plan(sources, names), _Ahead()
        reading.callback(ahead.wait)
        reading.callback(sources.cancel)
        wanted, size = ledger.needs.wanted, node.settings.buffer_bytes // _BATCHES_PER_BUFFER
        ready: list[_Named] = []
        for batch in batches(wanted.own_bytes, size):
            clock.switch("staging")
            tensors, fill = self._allocate(ledger, batch)
            clock.switch("apply")
            ahead.start(partial(read_missing, fill, sources, is_main=False))
            yield from self._hand_out(ready)
            with failing_loudly(lambda: self._yielded):
                ahead.finish()
            ready = tensors
        clock.switch("publication")
        sources.close()
        node.remember_stamp(sources.record)
        node.following.finish(sources.record)
        node.following.tell(name.model)
        clock.facts |= facts_of(sources.account.report(wanted.nbytes, {}))
        return ready

    def _plan(self, sources: Sources, names: list[str] | None) -> Ledger:
        """Of a tied group, only the first name is read. The others are its aliases."""
        me = sources.roster.me
        me.manifest, me.nbytes = me.id.encode(), sources.record.nbytes  # No relay has our order.
        sources.join(XXH3 if self._device.type == "cpu" else SUM64, set())
        catalog = sources.catalog(None) if names is None else sources.description()
        self._accept(sources.record)
        sources.clock.switch("planning")
        if absent := [repr(each) for each in names or () if each not in catalog.row_of]:
            raise LayoutMismatch(
                f"There is no {first_few(absent)} in {show(self._name)}: describe() lists its names"
            )
        groups = defaultdict(list)
        for each in sorted(catalog.names if names is None else set(names), key=layer_order):
            groups[catalog.tie[catalog.row_of[each]]].append(each)
        wanted = catalog.untied(ints([catalog.row_of[group[0]] for group in groups.values()]))
        ledger = Ledger(needs_of(wanted, catalog if groups else wanted, False, False))
        sources.cover(ledger)
        sources.began_writing = True
        self._aliases = {group[0]: group[1:] for group in groups.values() if group[1:]}
        return ledger

    def _allocate(self, ledger: Ledger, batch: slice) -> tuple[list[_Named], Fill]:
        """On the caller's thread, whose stream may still be using what the allocator hands back."""
        from weightwire.memory.fresh import new_tensor
        from weightwire.memory.tensors import Rows, memory_of_rows

        wanted: Manifest = ledger.needs.wanted
        names = list(wanted.names[batch])
        tensors = [new_tensor(wanted, row, self._device) for row in np.r_[batch].tolist()]
        memory = memory_of_rows(Rows(names, tensors, [], distributed=False), remember=False)
        memory.wait_for_devices()
        fill = Fill(memory, self._node.pool)
        fill.want(ledger, batch.start)
        return list(zip(names, tensors, strict=True)), fill

    def _hand_out(self, ready: list[_Named]) -> Iterator[_Named]:
        ready.reverse()
        while ready:
            name, tensor = ready.pop()
            copies = [(alias, tensor.clone()) for alias in self._aliases.get(name, ())]
            self._yielded = True
            yield name, tensor
            yield from copies


class _Ahead:
    """One piece of work at a time, on a thread that does not keep the process from exiting."""

    def __init__(self) -> None:
        self._over = threading.Event()
        self._over.set()
        self._failures: list[BaseException] = []

    def start(self, work: Callable[[], None]) -> None:
        over, failures = threading.Event(), self._failures

        def run() -> None:
            try:
                work()
            except BaseException as error:  # noqa: BLE001  `finish` raises it.
                failures.append(error)
            over.set()

        within = contextvars.copy_context().run
        threading.Thread(target=within, args=(run,), name="weightwire-ahead", daemon=True).start()
        self._over = over

    def finish(self) -> None:
        self._over.wait()
        if self._failures:
            raise self._failures.pop()

    def wait(self) -> None:
        self._over.wait()
        self._failures.clear()  # Their tracebacks keep tensors alive.
