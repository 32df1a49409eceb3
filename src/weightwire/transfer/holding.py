"""`Holding`: the caller's handle on a version that this process has."""

import os
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

from weightwire.protocol.coordinator_pb2 import Name
from weightwire.settings import timeout_argument
from weightwire.transfer.node import Node
from weightwire.transfer.offer import Offer
from weightwire.transfer.results import Report


class Holding:
    """Serves its tensors to other processes until it is released. Dropping it does not release it.

    Until then the caller must not write, move or free the tensors.
    """

    def __init__(
        self,
        node: Node,
        name: Name,
        offer: Offer | None,
        tensors: Callable[[], Mapping[str, Any]],
        report: Report,
    ) -> None:
        self.model = name.model
        self.version = name.version
        self.report = report
        self._node = node
        self._offer = offer
        self._tensors = tensors
        self._pid = os.getpid()

    @cached_property
    def tensors(self) -> Mapping[str, Any]:
        """The caller's tensors by name, or the new ones of a pull with no `into`."""
        return self._tensors()

    def release(self, *, timeout: float | None = None) -> None:
        """Admit no new readers, and wait up to `timeout` for those under way. Safe to repeat."""
        seconds = timeout_argument(timeout, self._node.settings)
        if (offer := self._offer) is not None and os.getpid() == self._pid:
            self._node.release([offer], seconds)
            self._offer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()

    def __repr__(self) -> str:
        return f"Holding(model={self.model!r}, version={self.version!r})"
