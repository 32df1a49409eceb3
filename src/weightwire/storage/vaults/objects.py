"""A prefix in S3, Google Cloud Storage or Azure Blob Storage as a vault."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from weightwire.errors import InvalidInput, Unauthorized, WeightwireError
from weightwire.memory.lanes import run_lanes
from weightwire.storage.base import File, Stream
from weightwire.storage.objects.bucket import (
    Bucket,
    is_directory,
    require_packages,
    require_unforked,
)
from weightwire.storage.objects.clouds.amazon import Amazon
from weightwire.storage.objects.clouds.base import Store
from weightwire.storage.objects.place import split_uri
from weightwire.storage.objects.ranges import Ranges
from weightwire.storage.objects.refusals import Refused
from weightwire.storage.retrier import Retrier, Transient
from weightwire.storage.vaults.base import Entry, Vault
from weightwire.storage.vaults.checks import bounded, require_name, too_large
from weightwire.storage.vaults.uploads import upload

if TYPE_CHECKING:
    from obstore import GetResult

_TAKEN = (304, 409, 412)  # How the stores say that a name exists, or is being written just now.
_DELETE_LANES = 16
_T = TypeVar("_T")


class ObjectVault(Vault):
    """It reads the cloud's variables at its first request, and then keeps its connections."""

    remote = True

    def __init__(self, uri: str) -> None:
        if "?" in uri or re.match(r"\w+://[^/]*:|(?i:s3a?|gc?s)://[^/]*@", uri):
            raise InvalidInput(  # It is not quoted, as it may hold a secret.
                "The address has a login, a port or a query: write s3://, gs:// or az:// and then "
                "BUCKET/PATH, and give the credential and the endpoint in the cloud's variables"
            )
        self._scheme, self._authority, key = split_uri(uri)
        require_packages(self._scheme)
        self.uri = f"{self._scheme}://{self._authority}/{key}".removesuffix("/")
        self._prefix = f"{key}/" if key else ""
        self._connecting = threading.Lock()
        self._connected: tuple[Bucket, Ranges] | None = None
        self._obeys_conditions = False  # Whether it has been seen to.

    def list(self, folder: str, retrier: Retrier) -> list[Entry]:
        folder = folder.removesuffix("/")
        below = f"{self._key(folder)}/" if folder else self._prefix
        listed = self._bucket.ask(lambda store: store.list(below or None).collect(), retrier)
        found = {meta["path"]: meta for meta in listed if meta["path"].startswith(below)}
        files = self._bucket.files(found.values(), self._prefix, {}, retrier)
        return sorted(
            Entry(file, found[self._prefix + name]["last_modified"].timestamp())
            for name, file in files.items()
            if file
        )

    def folders(self, retrier: Retrier) -> tuple[str, ...]:
        top = self._bucket.ask(lambda s: s.list_with_delimiter(self._prefix or None), retrier)
        return tuple(sorted(path.removeprefix(self._prefix) for path in top["common_prefixes"]))

    def get(self, name: str, max_bytes: int, retrier: Retrier) -> bytes | None:
        def content(reply: "GetResult") -> bytes:
            if reply.meta["size"] > max_bytes:
                raise too_large(self._shown(name), max_bytes)
            return bytes(reply.bytes())

        return self._get(name, content, retrier)

    def find(self, name: str, retrier: Retrier) -> File | None:
        with suppress(Unauthorized):
            if file := self._bucket.head(self._key(name), name, retrier):
                return file
        # Only the reply to a GET says what is absent, or why it is refused.
        return self._get(name, lambda reply: self._bucket.file(name, reply.meta), retrier)

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        _, ranges = self._connect()
        self._note_latency(ranges.latency)
        return ranges.reading(file._replace(name=self._key(file.name)), start, end, retrier)

    def put(
        self, name: str, chunks: Iterable[bytes | memoryview], most: int, retrier: Retrier
    ) -> None:
        key, pieces = self._key(name), bounded(chunks, most, self._shown(name), retrier)
        upload(self._bucket, key, pieces, most, retrier)

    def create(self, name: str, data: bytes, retrier: Retrier) -> bool:
        def compare() -> bool | None:
            return self._get(
                name, lambda it: it.meta["size"] == len(data) and bytes(it.bytes()) == data, retrier
            )

        def attempt(silence: float) -> bool:
            if self._put_if_absent(name, data, retrier, silence):
                return True
            # It may be ours, from an attempt whose reply was lost.
            if (is_same := compare()) is None:
                raise Transient("another write of that name is under way")
            return is_same

        if not self._obeys_conditions:  # If it does not, the write would destroy what is there.
            with suppress(Unauthorized):  # Then the write has the better message.
                if (is_same := compare()) is not None:
                    return is_same
        if not self._bucket.keep_trying(self._shown(name), attempt, retrier, "write"):
            return False
        self._require_conditions(name, data, retrier)
        return True

    def delete(self, names: Iterable[str], retrier: Retrier) -> None:
        def attempt(batch: tuple[str, ...], silence: float) -> None:
            try:
                bucket.delete(batch, retrier, silence)
            except Refused as refusal:
                if not refusal.is_absence:
                    raise

        def delete(batch: tuple[str, ...]) -> None:
            what = repr(bucket.root + batch[0]) if len(batch) == 1 else f"files in {self.uri!r}"
            bucket.keep_trying(what, partial(attempt, batch), retrier, "delete")

        if keys := tuple(map(self._key, names)):
            step = (bucket := self._bucket).cloud.deletes_at_once
            batches = [keys[start : start + step] for start in range(0, len(keys), step)]
            run_lanes(batches, delete, _DELETE_LANES)

    def close(self) -> None:
        if self._connected:
            self._connected[0].close()

    @property
    def _bucket(self) -> Bucket:
        return self._connect()[0]

    def _connect(self) -> tuple[Bucket, Ranges]:
        require_unforked()
        with self._connecting:
            if self._connected is None:
                bucket = Bucket(self._scheme, self._authority, self.uri)
                self._connected = bucket, Ranges(bucket)
            return self._connected

    def _key(self, name: str) -> str:
        return self._prefix + require_name(name, self.uri)

    def _shown(self, name: str) -> str:
        return repr(f"{self.uri}/{name}")

    def _note_latency(self, seconds: float) -> None:
        self.latency = min(self.latency or seconds, seconds or self.latency)

    def _get(self, name: str, take: Callable[["GetResult"], _T], retrier: Retrier) -> _T | None:
        key, bucket = self._key(name), self._bucket

        def question(store: Store) -> _T | None:
            began = time.monotonic()
            try:
                reply = store.get(key)
            except FileNotFoundError:  # That is an answer too.
                self._note_latency(time.monotonic() - began)
                raise
            self._note_latency(time.monotonic() - began)
            return None if is_directory(reply) else take(reply)

        def attempt(silence: float) -> _T | None:
            try:
                return bucket.once(question, retrier, silence)
            except Refused as refusal:
                may_hide = isinstance(bucket.cloud, Amazon) and refusal.code == "AccessDenied"
                if refusal.is_absence or (may_hide and not self._is_listed(name, retrier)):
                    return None
                raise

        return bucket.keep_trying(self._shown(name), attempt, retrier)

    def _is_listed(self, name: str, retrier: Retrier) -> bool:
        """S3 refuses what is absent unless the whole bucket may be listed. A prefix still may."""
        folder = (key := self._key(name)).rpartition("/")[0]
        try:
            found = self._bucket.ask(lambda s: s.list_with_delimiter(folder or None), retrier)
        except Unauthorized:
            raise Unauthorized(
                f"{self._shown(name)} is refused (403 AccessDenied), which is also S3's answer "
                "for an absent file to those who may not list: give a credential with "
                f"s3:GetObject and s3:ListBucket in {self._bucket.cloud.credentials}"
            ) from None
        return any(meta["path"] == key for meta in found["objects"])

    def _put_if_absent(self, name: str, data: bytes, retrier: Retrier, silence: float) -> bool:
        key = self._key(name)
        try:
            self._bucket.once(
                lambda s: s.put(key, data, mode="create"), retrier, silence, len(data)
            )
        except Refused as refusal:
            if refusal.status == 501:
                raise self._unconditional("rejects") from None
            if refusal.status not in _TAKEN:
                raise
            self._obeys_conditions = True
            return False
        return True

    def _require_conditions(self, name: str, data: bytes, retrier: Retrier) -> None:
        """Repeat a write that has succeeded, which must then be refused."""
        again = partial(self._put_if_absent, name, data, retrier)
        for _ in range(2):  # Somebody may have deleted it in between.
            if self._obeys_conditions:
                return
            self._bucket.keep_trying(self._shown(name), again, retrier, "write")
        if not self._obeys_conditions:
            with suppress(WeightwireError):  # Left there, it would make the next try look good.
                self.delete([name], retrier)
            raise self._unconditional("ignores")

    def _unconditional(self, does: str) -> InvalidInput:
        return InvalidInput(
            f"Cannot write to {self.uri!r}, as {self._bucket.cloud.endpoint} {does} conditional "
            "writes, and without them two writers could both win: upgrade the store, check any "
            "proxy on the way, or use a folder"
        )
