"""Asking both places that know of versions. With an archive, either one will do."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from weightwire.errors import Unavailable, WeightwireError, detached
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import UNANSWERED_SECONDS, Retrier
from weightwire.transfer.node import Node

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0
_GROWTH = 1.3
_T = TypeVar("_T")


class VersionLookup:
    """For one verb. An archive cannot be watched, so it is asked between short watches."""

    def __init__(self, node: Node, timeout: float) -> None:
        self.directory_failure: WeightwireError | None = None
        self.archive_failure: WeightwireError | None = None
        self._node, self._timeout = node, timeout
        self._deadline = time.monotonic() + timeout
        self._pause = 0.0

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def aside(self) -> str:
        """For the error of one who has found nothing."""
        if (archive := self._node.archive) is None:
            return ""
        silence = f". {self.directory_failure}" if self.directory_failure else ""
        return f". The archive {archive.uri!r} has no such version{silence}"

    def ask_directory(
        self, call: Callable[[float, float | None], _T], *, watches: bool, lists: bool = False
    ) -> _T | None:
        """`call` takes a wait and a patience. One that `lists` needs a coordinator."""
        node, left = self._node, self._deadline - time.monotonic()
        if node.archive is None:
            return call(left if watches else 0, left)
        node.require_open()
        until = time.monotonic() + (wait := max(min(self._pause if watches else 0, left), 0))
        self._pause = min(max(self._pause * _GROWTH, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        try:
            if not lists or node.coordinator is not None:
                answer, self.directory_failure = call(wait, None), None
                return answer
        except Unavailable as error:
            self.directory_failure = detached(error)
            warn_of_archive_alone(node, error)
        time.sleep(max(until - time.monotonic(), 0))
        return None

    def ask_archive(self, call: Callable[[Archive, Retrier], _T]) -> _T | None:
        if (archive := self._node.archive) is None:
            return None
        stall = self._node.settings.stall_timeout
        try:
            answer = call(archive, Retrier(min(self._timeout, stall), stall, UNANSWERED_SECONDS))
        except WeightwireError as error:
            self.archive_failure = detached(error)
            warn_once(self._node, f"The archive was passed over. {error}.")
            return None
        self.archive_failure = None
        return answer

    def require_archive(self) -> None:
        """When nothing has been found. Only silence may pass with time."""
        failure = self.archive_failure
        if failure is not None and (self.is_over or not isinstance(failure, Unavailable)):
            raise failure


def may_go_without_coordinator(node: Node) -> bool:
    """For verbs that change the directory. One that has ever answered is waited for."""
    has_answered = node.coordinator is not None and node.coordinator.has_answered
    return node.archive is not None and not has_answered


def warn_of_archive_alone(node: Node, error: Unavailable) -> None:
    warn_once(node, f"{error}. Going on with the archive alone.")


def warn_once(node: Node, text: str) -> None:
    if node.is_news(text.partition("(")[0]):
        log.warning("%s", text)
