"""One cache as the fleet has it: a few numbered snapshots, each a variant.

A name stands for one set of bytes, but no replica has the whole of a cache: the ranks on another
host compile other things, and so does a later replica. So each adds a part with what no other part
has, and serves all that it knows. Of those who race for a number, the losers take the winner's part
and look again at what is left.
"""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from weightwire.errors import Conflict, InvalidInput, TransferFailed, Unavailable
from weightwire.integrations.compile_caches.live import Found
from weightwire.integrations.compile_caches.pack import Packed, read_index, write_pack
from weightwire.integrations.compile_caches.snapshots import Snapshot, Snapshots
from weightwire.integrations.compile_caches.turns import turn
from weightwire.protocol.link import MIN_ATTEMPT_SECONDS
from weightwire.transfer.results import version_info

if TYPE_CHECKING:
    from weightwire.client import Client
    from weightwire.transfer.holding import Holding

VERSION = "1"  # The format of a snapshot. No step of a model has a part in these names.
MAX_PARTS = 32
_SECOND_TRY_SECONDS = 2.0  # Without progress.


class Listed(NamedTuple):
    variant: str
    identity: str  # A number is used again once its holders have gone, and this is not.
    nbytes: int
    holders: frozenset[str]


class Part(NamedTuple):
    variant: str
    snapshot: Snapshot
    files: dict[str, Packed]


class Directory:
    """The parts of all a model's caches, under a model name of their own."""

    def __init__(self, client: "Client", model: str) -> None:
        self.client, self.model = client, f"compile-caches/{model}"
        self.silent: set[str] = set()  # Holders that have failed, who would cost each part a wait.

    def look(self) -> list[Listed]:
        """Tries once, so that a coordinator that is down costs no time."""
        if self.client._settings.peers:
            raise InvalidInput("They need a coordinator: set `server` in place of `peers`")
        return [
            Listed(
                each.record.name.variant,
                str(version_info(each).metadata.get("snapshot", each.record.content)),
                each.record.nbytes,
                frozenset(holder.address for holder in each.holders),
            )
            for each in self.client._node.directory.list(self.model, 0)
            if each.holders and each.record.name.version == VERSION
        ]

    def pull(self, variant: str, into: Path) -> "Holding":
        """A dead peer refuses at once. Only a silent one, which may be busy, gets a second try."""
        began = time.monotonic()
        try:
            return self.client.pull(self.model, VERSION, into, variant=variant, timeout=0)
        except (Unavailable, TransferFailed):
            if time.monotonic() - began < MIN_ATTEMPT_SECONDS / 2:
                raise
        seconds = _SECOND_TRY_SECONDS
        return self.client.pull(self.model, VERSION, into, variant=variant, timeout=seconds)


class Parts:
    def __init__(self, directory: Directory, snapshots: Snapshots, stem: str) -> None:
        self.had: dict[str, Part] = {}  # By identity.
        self.sources: set[str] = set()
        self._directory, self._snapshots, self._client = directory, snapshots, directory.client
        self._variants = [f"{stem}.{number}" for number in range(MAX_PARTS)]
        self._holdings: dict[str, Holding] = {}

    @property
    def served(self) -> int:
        return len(self._holdings)

    def among(self, listed: Sequence[Listed]) -> list[Listed]:
        by_variant = {each.variant: each for each in listed}
        return [by_variant[variant] for variant in self._variants if variant in by_variant]

    def get(self, listed: Listed) -> Part:
        """The first rank of a host pulls it, and the others find it there."""
        if listed.identity not in self.had:
            with ExitStack() as on_failure:
                snapshot = self._snapshots.open(listed.identity)
                on_failure.callback(snapshot.close)
                with turn(snapshot.filling) as waited:
                    if not snapshot.whole.exists():
                        self._pull(listed, snapshot.files, has_just_failed=waited)
                        snapshot.whole.touch()
                on_failure.callback(self._release, listed.identity, 0)
                index = read_index(snapshot.files)
                self.had[listed.identity] = Part(listed.variant, snapshot, index)
                on_failure.pop_all()
        return self.had[listed.identity]

    def serve_all(self) -> None:
        for identity, part in list(self.had.items()):
            try:
                if identity not in self._holdings:
                    self._holdings[identity] = self._publish(identity, part)
            except Conflict:  # Its number was used again, so its files are in no part any more.
                self.had.pop(identity).snapshot.close()

    def add(self, files: dict[str, Found], taken: Sequence[Listed]) -> int | None:
        """Returns how many files the new part has, or `None` if another took its number first."""
        used = {each.variant for each in taken}
        if (variant := next((v for v in self._variants if v not in used), None)) is None:
            raise InvalidInput(
                f"It has its {MAX_PARTS} parts already: to start afresh, retire version "
                f"{VERSION} of {self._directory.model!r}"
            )
        with ExitStack() as unless_listed:
            snapshot = self._snapshots.open(identity := uuid.uuid4().hex)
            unless_listed.callback(snapshot.close)
            snapshot.files.mkdir()
            if not (count := write_pack(snapshot.files, files)):
                return 0
            snapshot.whole.touch()
            part = Part(variant, snapshot, read_index(snapshot.files))
            try:
                self._holdings[identity] = self._publish(identity, part)
            except Conflict:
                return None
            self.had[identity] = part
            unless_listed.pop_all()
        return count

    def close(self, timeout: float) -> None:
        while self.had:
            identity, part = self.had.popitem()
            self._release(identity, timeout)
            part.snapshot.close()

    def _publish(self, identity: str, part: Part) -> "Holding":
        model, files = self._directory.model, part.snapshot.files
        return self._client.publish(
            model, VERSION, files, variant=part.variant, metadata={"snapshot": identity}
        )

    def _pull(self, listed: Listed, into: Path, *, has_just_failed: bool) -> None:
        directory = self._directory
        if has_just_failed or listed.holders <= directory.silent:
            directory.silent |= listed.holders
            raise Unavailable("Its holders have already failed to answer")
        try:
            holding = directory.pull(listed.variant, into)
        except (Unavailable, TransferFailed):
            directory.silent |= listed.holders
            raise
        self._holdings[listed.identity] = holding
        self.sources |= {source.name for source in holding.report.sources}

    def _release(self, identity: str, timeout: float) -> None:
        if (holding := self._holdings.pop(identity, None)) is not None:
            holding.release(timeout=timeout)
