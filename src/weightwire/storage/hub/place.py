"""One commit of a model on the Hugging Face Hub, as a place. Its cached files are read locally."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from weightwire.errors import NotFound, Unavailable
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.disk import local
from weightwire.storage.hub.address import COMMIT, HubAddress
from weightwire.storage.hub.api import HubApi
from weightwire.storage.hub.cache import HubCache, Tree, blob_of, checked_tree
from weightwire.storage.hub.hashes import HASH
from weightwire.storage.hub.notes import Note, SharedNotes
from weightwire.storage.names import Choice
from weightwire.storage.reading.listing import INDEX, SINGLE
from weightwire.storage.retrier import Retrier

log = logging.getLogger(__name__)

_PARTIAL = "only those of its files are known that a cache has"


class _Listed(NamedTuple):
    tree: Tree
    whole: bool


class HubPlace(Place):
    """Asks the Hub only what the fleet has not, and makes do without it where it can."""

    def __init__(
        self, address: HubAddress, retrier: Retrier, shared_notes: SharedNotes, own_cache: Path
    ) -> None:
        self.address, self.model = address, address.model
        self._retrier, self._shared_notes = retrier, shared_notes
        self._api = HubApi(address.repository)
        self.cache = HubCache(self._api.cache_folder, address.repository)
        # What a seed needs to start again from its own files, with no Hub and no fleet.
        self._memo = HubCache(own_cache / ".hub", address.repository)
        self._is_sure = True  # Of its commit.
        self._notes: list[str] = []
        self._listing = threading.Lock()
        self._listed: _Listed | Unavailable | None = None
        self._outage: Unavailable | None = None
        self._copies: dict[str, Path | None] = {}
        revision = address.revision
        self.commit = revision if COMMIT.fullmatch(revision) else self._resolve_branch()

    @property
    def entry(self) -> str:  # type: ignore[override]
        path = self.address.path
        return path.rpartition("/")[2] if path and path in self._tree().tree else ""

    @property
    def latency(self) -> float:  # type: ignore[override]
        return self._api.http.latency

    @property
    def notes(self) -> list[str]:
        return self._notes

    @property
    def is_whole(self) -> bool:
        """With no list at all, only a peer can supply it, and that has the commit's own."""
        try:
            return self._tree().whole
        except Unavailable:
            return True

    @cached_property
    def prefix(self) -> str:
        """What precedes the name of each of its files, in the repository."""
        try:
            path = self.address.path.removesuffix(self.entry).rstrip("/")
        except Unavailable:
            path = self.address.path
        return f"{path}/" if path else ""

    def everything(self) -> Mapping[str, File]:
        return self._files

    def copy_of(self, file: File) -> Path | None:
        if file.name not in self._copies:
            self._copies[file.name] = self.cache.copy_of(self.commit, self.prefix + file.name, file)
        return self._copies[file.name]

    def is_remote(self, file: File) -> bool:
        return bool(file.size) and self.copy_of(file) is None

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        if (copy := self.copy_of(file)) is not None:
            return local.reading(copy, "", start, end, retrier)
        return self._api.reading(self.commit, self.prefix + file.name, file, start, end, retrier)

    def opened(self, file: File) -> AbstractContextManager[int] | None:
        return None if (copy := self.copy_of(file)) is None else local.opened(copy)

    def require_usable(self, wanted: Sequence[File], choice: Choice) -> None:
        if not (self.is_whole or choice.include or self.entry or {INDEX, SINGLE} & {*self._files}):
            raise Unavailable(
                f"The cache has only part of {self.model!r}, and {self._outage}. To make do with "
                "that part, name its files in `include`"
            )
        copies = {file: copy for file in wanted if (copy := self.copy_of(file)) is not None}
        wrong = self.cache.checked.wrong_among([(copy, f.tag) for f, copy in copies.items()])
        for file in (file for file, copy in copies.items() if copy in wrong):
            log.warning("The Hub's cache has other bytes as %r of %r.", file.name, self.model)
            self._copies[file.name] = None

    def remember(self, *, in_hub_cache: bool, fetched: Sequence[File] = ()) -> None:
        """Note what offline use needs."""
        listed, cache = self._listed, self.cache if in_hub_cache else self._memo
        tree = listed.tree if isinstance(listed, _Listed) and listed.whole else None
        blobs = [(cache.root / "blobs" / f.tag, f.tag) for f in fetched if not self.copy_of(f)]
        try:
            cache.remember(self.address.revision, self.commit, tree, is_sure=self._is_sure)
            cache.checked.add([blob for blob in blobs if HASH.fullmatch(blob[1])])
        except OSError as error:  # A read-only cache is common, and still usable.
            log.warning(
                "The cache cannot note that %r of %r is %s (%s): offline, give that revision.",
                *(self.address.revision, self.model, self.commit, error.strerror),
            )

    def leave_to_peers(self) -> None:
        """Drop a list that is not whole."""
        self._listed = self._outage
        vars(self).pop("_files", None)
        self._notes = [note for note in self._notes if not note.endswith(_PARTIAL)]

    def close(self) -> None:
        self._api.http.close()

    @cached_property
    def _files(self) -> dict[str, File]:
        tree, prefix = self._tree().tree, self.prefix
        named = ((n.removeprefix(prefix), e) for n, e in tree.items() if n.startswith(prefix))
        files = {name: File(name, e["size"], blob_of(e) or self.commit + "?") for name, e in named}
        if prefix and not files:
            raise NotFound(
                f"The Hub model {self.address.repository!r} has no subfolder or file "
                f"{self.address.path!r}: check the path, and write a slash in a branch as %2F"
            )
        return files

    def _resolve_branch(self) -> str:
        revision, endpoint = self.address.revision, self._api.endpoint
        topic = ("hub-branch-1", self.address.repository, revision)
        newest = min(self.cache, self._memo, key=lambda cache: cache.age_of(revision))
        cached, noted = newest.commit_of(revision), ""

        def ask(last: Note | None) -> Note:
            nonlocal noted
            noted = "" if cached and self._api.offline else _commit_in(last)
            retrier = self._brief_retrier() if noted or cached else self._retrier
            return {"endpoint": endpoint, "commit": self._api.commit_of(revision, retrier)}

        def will_do(note: Note, fresh: bool) -> bool:
            return fresh and note.get("endpoint") == endpoint and bool(_commit_in(note))

        try:
            return _commit_in(self._settle(topic, ask, will_do))
        except Unavailable as error:
            if not (commit := noted or cached):
                raise Unavailable(
                    f"{error}; to read it from a peer, give its commit as the revision"
                ) from None
            self._outage, self._is_sure = error, False
        self._shared_notes.offer(topic, {"endpoint": "", "commit": commit})
        whose = "the fleet" if noted else "the cache"
        self._note(f"{revision!r} is taken to be {commit}, as {whose} last saw it")
        return commit

    def _tree(self) -> _Listed:
        with self._listing:
            if self._listed is None:
                try:
                    self._listed = self._list()
                except Unavailable as error:
                    self._listed = error
        if isinstance(self._listed, Unavailable):
            raise Unavailable(str(self._listed))
        return self._listed

    def _list(self) -> _Listed:
        topic = ("hub-tree-1", self.address.repository, self.commit)
        if (tree := self.cache.tree(self.commit) or self._memo.tree(self.commit)) is not None:
            self._shared_notes.offer(topic, {"files": tree, "whole": True})
            return _Listed(tree, True)
        here, noted = self.cache.contents(self.commit), None

        def ask(last: Note | None) -> Note:
            nonlocal noted
            noted = _listed_in(last)
            retrier = self._brief_retrier() if noted or here else self._retrier
            return {"files": self._api.tree(self.commit, retrier), "whole": True}

        def will_do(note: Note, fresh: bool) -> bool:
            listed = _listed_in(note)
            return bool(listed and listed.whole and all(map(blob_of, listed.tree.values())))

        try:
            return _Listed(self._settle(topic, ask, will_do)["files"], True)
        except Unavailable as error:
            if noted is None and not here:
                raise
            self._outage = error
        if noted is not None and (noted.whole or noted.tree.keys() >= here.keys()):
            listed = noted
        else:
            self._shared_notes.offer(topic, {"files": here, "whole": False})
            listed = _Listed(here, False)
        if not listed.whole:
            self._note(_PARTIAL)
        return listed

    def _settle(
        self,
        topic: tuple[str, ...],
        ask: Callable[[Note | None], Note],
        will_do: Callable[[Note, bool], bool],
    ) -> Note:
        """One that may not ask the Hub takes no turn from those who may."""
        if self._api.offline:
            return ask(self._shared_notes.last(topic))
        return self._shared_notes.settle(topic, ask, will_do)

    def _brief_retrier(self) -> Retrier:
        """Where there is something to fall back on, the Hub is not waited for as long."""
        patience = 0 if self._outage else min(self._retrier.patience, self._retrier.silence)
        return Retrier(patience, self._retrier.silence, self._retrier.unanswered)

    def _note(self, consequence: str) -> None:
        why = "HF_HUB_OFFLINE is set" if self._api.offline else "The Hub does not answer"
        self._notes.append(f"{why}, so {consequence}")
        if consequence == _PARTIAL or not self._api.offline:
            log.warning("%s. For %r, %s.", self._outage, self.model, consequence)


def _commit_in(note: Note | None) -> str:
    commit = str((note or {}).get("commit"))
    return commit if COMMIT.fullmatch(commit) else ""


def _listed_in(note: Note | None) -> _Listed | None:
    try:
        return _Listed(checked_tree((note or {}).get("files")), (note or {}).get("whole") is True)
    except ValueError:
        return None
