"""Making a version complete. Each rank leaves a marker, and whoever then sees them all commits.

The commit is one conditional write, so a version is all there or absent, and a name has one winner.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

from weightwire.errors import Conflict
from weightwire.protocol.names import ranks_content, show
from weightwire.storage.archive import keys
from weightwire.storage.archive.newest import point_to
from weightwire.storage.archive.records import Commit
from weightwire.storage.archive.versions import Archive
from weightwire.storage.retrier import Retrier

log = logging.getLogger(__name__)


class Committer:
    """For one rank. One that is alone is rank 0 of 1."""

    def __init__(
        self,
        archive: Archive,
        draft: Commit,
        rank: int,
        world_size: int,
        run: str,
        retrier: Retrier,
    ) -> None:
        """The draft's `content` is this rank's own."""
        self._archive, self._vault, self._retrier = archive, archive.vault, retrier
        self._draft, self._rank, self._world_size = draft, rank, world_size
        self._folder = keys.of_run(draft.name, run)
        self._markers = [f"{self._folder}/{n}-of-{world_size}.json" for n in range(world_size)]

    def is_done(self) -> bool:
        """Whether the version is there with this rank's bytes. With others, that is a conflict."""
        if (commit := self._archive.find(self._draft.name, self._retrier)) is None:
            return False
        if not has_content(commit, self._draft.content, self._rank, self._world_size):
            raise taken(commit, self._archive)
        return True

    def mark(self, draft: Commit) -> None:
        """From here on, `prune` leaves alone the bases that its part needs."""
        self._draft, data = draft, draft.encode()
        self._vault.put(self._markers[self._rank], [data], len(data), self._retrier)

    def commit(self, known: Sequence[str], job_age: float | None) -> None:
        """`known` are the ranks' content ids, if the coordinator has told them.

        A job that restarts may keep its run, and must not be completed by what it saved before.
        """
        if (markers := self._all_markers(job_age)) is None:
            is_over = self.is_done()  # Another rank may have been quicker, and have tidied up.
        elif not _belong_together(markers, known):
            log.warning(
                "The ranks have saved %s from different calls of publish(), so it is not complete "
                "until each has saved its last.",
                show(self._draft.name),
            )
            is_over = False
        else:
            whole = self._join(markers)
            point_to(self._archive, whole, self._retrier)
            key = keys.of_commit(whole.name)
            is_over = self._vault.create(key, whole.encode(), self._retrier) or self.is_done()
            if not is_over:
                raise Conflict(f"While it was saved, {show(whole.name)} was retired: save it again")
        if is_over:
            done = self._markers if markers else self._markers[self._rank :][:1]
            self._vault.delete(done, self._retrier)

    def _all_markers(self, job_age: float | None) -> list[Commit] | None:
        if self._world_size == 1:
            return [self._draft]
        listed = {e.file.name: e.modified for e in self._vault.list(self._folder, self._retrier)}
        if not listed.keys() >= set(self._markers):
            return None
        now = listed[self._markers[self._rank]]  # By the store's clock, as the others are.
        if job_age is not None and min(map(listed.__getitem__, self._markers)) < now - job_age:
            return None
        found = self._archive.each(
            lambda key: self._archive.read_record(key, self._retrier), self._markers
        )
        return None if None in found else list(filter(None, found))

    def _join(self, markers: list[Commit]) -> Commit:
        if self._world_size == 1:
            return self._draft
        parts = [marker.parts[0] for marker in markers]
        return replace(
            markers[0],
            content=ranks_content(part.content for part in parts),
            stamp=max(marker.stamp for marker in markers),
            nbytes=self._archive.catalog(self._draft.model, parts, self._retrier).nbytes,
            metadata=next(filter(None, (marker.metadata for marker in markers)), ""),
            base=next(filter(None, (marker.base for marker in markers)), ""),
            config=next(filter(None, (marker.config for marker in markers)), ""),
            shares=[[part.manifest, part.content] for part in parts],
            parts=parts,
        )


def _belong_together(markers: list[Commit], known: Sequence[str]) -> bool:
    """A job may publish a name again with other bytes, while some markers are from before."""
    if known:
        return list(known) == [marker.content for marker in markers]
    firsts, lasts = zip(*(marker.attempts for marker in markers), strict=True)
    return bool(max(firsts) <= min(lasts))


def has_content(commit: Commit, content: str, rank: int, world_size: int) -> bool:
    if world_size == 1:
        return commit.content == content
    return len(commit.shares) == world_size and commit.shares[rank][1] == content


def taken(commit: Commit, archive: Archive) -> Conflict:
    return Conflict(
        f"Other bytes are archived as {show(commit.name)} in {archive.uri!r}: use a new version, "
        "or retire this one first"
    )
