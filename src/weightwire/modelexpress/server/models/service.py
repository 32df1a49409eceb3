"""The four calls."""

import logging
from collections.abc import Generator, Iterator
from concurrent.futures import wait
from contextlib import closing, contextmanager
from functools import partial

import grpc

from weightwire.addresses import Address
from weightwire.errors import NotFound, WeightwireError, first_few
from weightwire.modelexpress.protocol import model_pb2 as pb
from weightwire.modelexpress.server.models import snapshots
from weightwire.modelexpress.server.models.asked import Asked, checked_paths, is_on_hub, shown
from weightwire.modelexpress.server.models.chunks import chunks_of
from weightwire.modelexpress.server.models.copies import Damaged
from weightwire.modelexpress.server.models.downloads import Downloads, has_all, in_background
from weightwire.modelexpress.server.models.origins import Origins
from weightwire.modelexpress.server.models.snapshots import Snapshot
from weightwire.modelexpress.server.models.stalls import unless_stalled
from weightwire.protocol.names import matches_any
from weightwire.protocol.routes import Status
from weightwire.settings import Settings
from weightwire.storage.fetching.cache import Cache

log = logging.getLogger(__name__)

_RESOLVE_SECONDS = 30.0
_CLOSE_SECONDS = 2.0
_MAX_DETAILS = 600  # Of a status, where a character may take 12 bytes and a client takes 8 KiB.


class Models:
    def __init__(self, settings: Settings) -> None:
        self._timeout, self._cache = settings.timeout, Cache(settings)
        self._origins, self._patterns = Origins(settings), settings.origins
        self._downloads = Downloads(self._origins)

    def start(self, address: Address) -> None:
        self._origins.start(address)

    def close(self) -> None:
        self._origins.close()
        self._downloads.wait_for_all(_CLOSE_SECONDS)

    def ensure_model_downloaded(
        self, request: pb.ModelDownloadRequest
    ) -> Iterator[pb.ModelStatusUpdate]:
        asked = self._allowed(request)
        return unless_stalled(self._ensure(asked, request), self._timeout)

    def list_model_files(self, request: pb.ModelFilesRequest) -> pb.ModelFileList:
        snapshot, names = self._select(request)
        files = [pb.ModelFileInfo(relative_path=name, size=snapshot.sizes[name]) for name in names]
        total = sum(file.size for file in files)
        return pb.ModelFileList(model_name=request.model_name, files=files, total_size=total)

    def stream_model_files(self, request: pb.ModelFilesRequest) -> Iterator[pb.FileChunk]:
        snapshot, names = self._select(request)
        return unless_stalled(self._stream(snapshot, names, request.chunk_size), self._timeout)

    def delete_model(self, request: pb.DeleteModelRequest) -> pb.DeleteModelResponse:
        """No download has a status to forget: every request looks at the files themselves."""
        message = (
            f"The files of {shown(request.model_name)} stay until they are evicted, or removed "
            "with `weightwire cache remove`"
        )
        return pb.DeleteModelResponse(success=True, message=message)

    def _allowed(self, request: pb.ModelDownloadRequest | pb.ModelFilesRequest) -> Asked:
        """It downloads with its own credentials, which may read far more than a caller should."""
        if not matches_any((asked := Asked.checked(request)).uri, self._patterns):
            raise Status(
                grpc.StatusCode.PERMISSION_DENIED,
                f"The coordinator may not fetch {shown(asked.uri)}: add a pattern for it to its "
                "`origins` setting (WEIGHTWIRE_ORIGINS)",
            )
        return asked

    def _ensure(
        self, asked: Asked, request: pb.ModelDownloadRequest
    ) -> Generator[pb.ModelStatusUpdate]:
        with self._as_status():
            snapshot = self._resolve_or_fall_back(asked, request.ignore_weights)
        update = partial(
            pb.ModelStatusUpdate,
            model_name=request.model_name,
            provider=request.provider,
            # A client sends it back as a pin, which only the Hub's models take.
            resolved_revision=snapshot.revision if is_on_hub(asked.model) else None,
        )
        names = snapshot.names(ignore_weights=request.ignore_weights)
        try:
            with closing(self._cache.enter(snapshot.model, snapshot.version)) as lease:
                for news in self._downloads.complete(snapshot, lease.path, names):
                    yield update(status=pb.DOWNLOADING, message=news)
                snapshots.record(snapshot, lease.path, as_newest=not asked.revision)
        except WeightwireError as error:
            self._require_running()
            log.warning("%s. A client goes without %r.", error, asked.model)
            yield update(status=pb.ERROR, message=str(error))
        else:
            yield update(status=pb.DOWNLOADED, message="The files are in the coordinator's cache")

    def _stream(
        self, snapshot: Snapshot, names: list[str], chunk_size: int
    ) -> Generator[pb.FileChunk]:
        with (
            self._as_status(),
            closing(self._cache.enter(snapshot.model, snapshot.version)) as lease,
        ):
            for _ in self._downloads.complete(snapshot, lease.path, names):
                pass  # They were evicted since, or it was another coordinator that had them.
            snapshots.record(snapshot, lease.path, as_newest=False)
            mend = partial(self._downloads.mend, snapshot)
            yield from chunks_of(snapshot, lease.path, names, chunk_size, mend)

    def _select(self, request: pb.ModelFilesRequest) -> tuple[Snapshot, list[str]]:
        asked, paths = self._allowed(request), checked_paths(request.file_selector.paths)
        with self._as_status():
            snapshot = self._find(asked)
            names = snapshot.names(ignore_weights=request.ignore_weights)
            what = f"{asked.model!r} at {snapshot.revision}"
            what += ", less its weights," * request.ignore_weights
            if absent := sorted(set(paths).difference(names)):
                lacked = first_few(list(map(shown, absent)))
                raise NotFound(f"{what} lacks {lacked}: select those that ListModelFiles gives")
            if not names:
                raise NotFound(f"{what} has no files that are served: check the name")
        return snapshot, paths or names

    def _find(self, asked: Asked) -> Snapshot:
        for snapshot, _ in snapshots.recorded(self._cache, asked.model):
            if asked.revision in ("", snapshot.revision):
                return snapshot
        if not asked.revision:
            raise NotFound(
                f"The coordinator has no snapshot of {asked.model!r}: call EnsureModelDownloaded"
            )
        return self._resolve(asked)[0]

    def _resolve_or_fall_back(self, asked: Asked, ignore_weights: bool) -> Snapshot:
        try:
            snapshot, beyond_reach = self._resolve(asked)
        except NotFound as error:
            if asked.revision or not (usable := self._usable(asked.model, ignore_weights)):
                raise
            log.warning("%s. Using the cache's snapshot %s.", error, usable[0].revision)
            return usable[0]
        if asked.revision or beyond_reach.isdisjoint(snapshot.names(ignore_weights=ignore_weights)):
            return snapshot
        usable = self._usable(asked.model, ignore_weights)
        return usable[0] if usable and snapshot not in usable else snapshot  # A peer may have it.

    def _resolve(self, asked: Asked) -> tuple[Snapshot, set[str]]:
        """On another thread, because the patience of each of its requests would add up."""
        patience = min(self._timeout, _RESOLVE_SECONDS / 2)
        outcome = in_background(partial(self._origins.resolve, asked, patience))
        if not wait([outcome], _RESOLVE_SECONDS).done:
            raise NotFound(
                f"The origin of {asked.model!r} has not listed it within {_RESOLVE_SECONDS:g} s: "
                "check the coordinator's network"
            )
        try:
            return outcome.result()
        except WeightwireError as error:
            raise NotFound(str(error)) from None

    def _usable(self, model: str, ignore_weights: bool) -> list[Snapshot]:
        """Those that need no download, the newest first."""
        return [
            snapshot
            for snapshot, folder in snapshots.recorded(self._cache, model)
            if has_all(snapshot, folder, snapshot.names(ignore_weights=ignore_weights))
        ]

    @contextmanager
    def _as_status(self) -> Iterator[None]:
        """Around work for a valid request, where an `InvalidInput` is no fault of the client's."""
        try:
            yield
        except WeightwireError as error:
            self._require_running()
            codes = {NotFound: grpc.StatusCode.NOT_FOUND, Damaged: grpc.StatusCode.DATA_LOSS}
            code = codes.get(type(error), grpc.StatusCode.UNAVAILABLE)
            raise Status(code, str(error)[:_MAX_DETAILS]) from None

    def _require_running(self) -> None:
        if self._origins.closed:
            raise Status(
                grpc.StatusCode.UNAVAILABLE,
                "The coordinator is stopping: ask again once it is back",
            )
