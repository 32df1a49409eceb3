"""`Holding`: the caller's handle on a version that this process has."""

import os
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from weightwire.errors import InvalidInput, Unavailable
from weightwire.protocol.coordinator_pb2 import Claim, Record
from weightwire.protocol.names import check_count, show
from weightwire.settings import timeout_argument
from weightwire.transfer.contents.staged import Staged
from weightwire.transfer.node import Node
from weightwire.transfer.results import Report, operation
from weightwire.transfer.serving.offer import Offer
from weightwire.transfer.verbs.saving import save
from weightwire.transfer.verbs.waits import wait_for_readers


class Holding:
    """Serves its tensors to other processes until it is released. Dropping it does not release it.

    Until then the caller must not write, move or free the tensors, unless they were copied.
    """

    def __init__(
        self,
        node: Node,
        record: Record,
        offer: Offer | None,
        tensors: Callable[[], Mapping[str, Any]],
        report: Report,
        *,
        token: str = "",
        staged: Staged | None = None,
        on_release: Callable[[], None] = lambda: None,
        path: Path | None = None,
    ) -> None:
        self.model = record.name.model
        self.version = record.name.version
        self.report = report
        self.path = path
        """The folder that has its files, or `None` for tensors."""
        self._node, self._record, self._offer, self._tensors = node, record, offer, tensors
        self._token, self._staged, self._on_release = token, staged, on_release
        self._claim = offer.claim if offer else Claim(name=record.name, stamp=record.stamp)
        self._applying = threading.Lock()
        self._pid = os.getpid()

    @cached_property
    def tensors(self) -> Mapping[str, Any]:
        """By name: the caller's, a snapshot's, new ones, or for files their paths."""
        return self._tensors()

    def apply(self) -> None:
        """Copy a staged pull into its `into`, and serve that from now on."""
        self._require_usable()
        name = self._record.name
        with self._applying:
            if self._staged is None:
                raise InvalidInput(
                    f"There is nothing to apply of {show(name)}: apply() works once after a pull "
                    "with `staged=True`, and before release()"
                )
            with operation("apply", "planning", name) as clock:
                clock.facts["nbytes"] = self.report.nbytes
                given, self._offer = self._staged.apply(self._offer, clock)
                self._staged, self._tensors = None, given.named.copy
                self._token = self._node.following.hold(self._record, self._offer)
            stages = {key: self.report.stages[key] + more for key, more in clock.stop().items()}
            self.report = replace(self.report, seconds=sum(stages.values()), stages=stages)

    def save(self) -> None:
        """Write this rank's shards to the archive. The version is there once every rank has."""
        self._require_usable()
        name = self._record.name
        if (offer := self._offer) is None:
            raise InvalidInput(
                f"There is nothing to save of {show(name)}: call save() before release(), and "
                "pull with `serve=True`"
            )
        with operation("save", "publication", name) as clock:
            save(self._node, offer, clock)

    def wait_for_readers(self, count: int | None = None, *, timeout: float | None = None) -> None:
        """Until `count` clients have read the version, or else all live ones that are due to."""
        seconds = timeout_argument(timeout, self._node.settings)
        count = None if count is None else check_count("count", count, 0, 2**31)
        self._require_usable()
        if (offer := self._offer) is not None:
            self._claim = offer.claim
            if offer.lost_name:
                raise Unavailable(
                    f"Nobody can read this copy of {show(self._record.name)} any more, for the "
                    "name was retired or stands for other bytes"
                )
        wait_for_readers(self._node, self._claim, count, seconds)

    def release(self, *, timeout: float | None = None) -> None:
        """Admit no new readers, and wait up to `timeout` for those under way. Safe to repeat."""
        seconds = timeout_argument(timeout, self._node.settings)
        if os.getpid() != self._pid:
            return
        with self._applying:
            offer, staged, self._staged = self._offer, self._staged, None
        try:
            if offer is not None:
                self._node.release([offer], seconds)
                self._claim, self._offer = offer.claim, None
        finally:
            self._node.following.drop(self.model, self._token)
            if staged is not None:
                staged.discard()
            self._on_release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        raise InvalidInput(
            "A holding cannot be pickled or copied: pass on its `model` and `version`, to pull"
        )

    def __repr__(self) -> str:
        return f"Holding(model={self.model!r}, version={self.version!r})"

    def _serving(self) -> tuple[Node, Offer]:
        """For integrations that add another way to read it."""
        self._require_usable()
        if (offer := self._offer) is None or not offer.admitting:
            raise InvalidInput(
                f"This copy of {show(self._record.name)} is not being served: pull with "
                "`serve=True`, and do not release it yet"
            )
        return self._node, offer

    def _require_usable(self) -> None:
        if os.getpid() != self._pid:
            raise InvalidInput("This holding came through a fork: use it in the parent process")
        self._node.require_open()
