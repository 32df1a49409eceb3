"""A prefix in S3, Google Cloud Storage or Azure Blob Storage, as a place."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING

from weightwire.errors import InvalidInput, NotFound, Unauthorized
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.objects.bucket import Bucket, is_key
from weightwire.storage.objects.ranges import Ranges
from weightwire.storage.retrier import Retrier

if TYPE_CHECKING:
    from obstore import ObjectMeta

_USUAL_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "az"),
}
SCHEMES = tuple(_USUAL_SCHEME)


class ObjectPlace(Place):
    def __init__(self, uri: str, retrier: Retrier) -> None:
        """Lists the top of the prefix. A key is taken as written, with no percent-decoding."""
        scheme, authority, key = split_uri(uri)
        self.model = f"{scheme}://{authority}/{key}".removesuffix("/")
        self._bucket, self._retrier = Bucket(scheme, authority, self.model), retrier
        self._ranges = Ranges(self._bucket)
        self._prefix = f"{key}/" if key else ""
        self._seen: dict[str, File | None] = {}
        self._top: dict[str, File] | None = None
        self._everything: dict[str, File] | None = None
        try:
            self.top()
        except (NotFound, Unauthorized):  # One object may be readable with no right to list.
            if not key or uri.endswith("/") or not self._adopt(key):
                raise

    @property
    def latency(self) -> float:  # type: ignore[override]
        return self._ranges.latency

    def everything(self) -> Mapping[str, File]:
        if self._everything is None:
            found = self._bucket.ask(
                lambda store: store.list(self._prefix or None).collect(), self._retrier
            )
            if not (files := self._files(found)):
                raise self._empty()
            self._everything = files
        return self._everything

    def top(self) -> Mapping[str, File]:
        if self._top is None:
            found = self._bucket.ask(
                lambda store: store.list_with_delimiter(self._prefix or None), self._retrier
            )
            if not (files := self._files(found["objects"])) and not found["common_prefixes"]:
                raise self._empty()
            self._top = files
        return self._top

    def find(self, name: str) -> File | None:
        listed = self._everything is not None or (self._top is not None and "/" not in name)
        if name not in self._seen and not listed and is_key(name):
            self._seen.setdefault(name, self._bucket.head(self._prefix + name, name, self._retrier))
        return self._seen.get(name)

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        return self._ranges.reading(
            file._replace(name=self._prefix + file.name), start, end, retrier
        )

    def close(self) -> None:
        self._bucket.close()

    def _adopt(self, key: str) -> bool:
        """Make it the entry, if it is an object."""
        folder, slash, name = key.rpartition("/")
        with suppress(Unauthorized):  # S3's answer for what is absent, to those who may not list.
            if file := self._bucket.head(key, name, self._retrier):
                self._prefix, self.entry, self._seen = folder + slash, name, {name: file}
        return bool(self.entry)

    def _files(self, found: Iterable["ObjectMeta"]) -> dict[str, File]:
        listed = self._bucket.files(found, self._prefix, self._seen, self._retrier)
        kept = {name: self._seen.setdefault(name, file) for name, file in listed.items()}
        return {name: file for name, file in kept.items() if file}

    def _empty(self) -> NotFound:
        return NotFound(f"There is nothing at {self.model!r}: check the path")


def split_uri(uri: str) -> tuple[str, str, str]:
    """Into the usual scheme, the authority and the key."""
    scheme, _, rest = uri.partition("://")
    authority, _, key = rest.rstrip("/").partition("/")
    if scheme.lower() not in SCHEMES or not authority or (key and not is_key(key)):
        raise InvalidInput(
            f"{uri!r} does not name objects: write s3://, gs:// or az:// and then BUCKET/PATH, "
            "with no empty part, part of dots or control character"
        )
    return _USUAL_SCHEME[scheme.lower()], authority, key
