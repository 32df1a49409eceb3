"""A prefix in S3, Google Cloud Storage or Azure Blob Storage.

obstore lists and signs. The bytes come through `Web` wherever a URL is enough to get them, because
obstore copies them, and neither obeys Retry-After nor shows it.
"""

import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from weightwire.errors import InvalidInput, NotFound, Unauthorized, WeightwireError
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.bucket import Bucket, bare, is_key, started
from weightwire.storage.effort import Effort, Receive, Transient, changed, resuming
from weightwire.storage.refusals import Refused, explain, no_ranges
from weightwire.storage.web import asking_for

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

_USUAL_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "az"),
}
SCHEMES = tuple(_USUAL_SCHEME)

_SIGNATURE_LIFE = timedelta(hours=1)
_SIGN_AGAIN_SECONDS = 1800
_CHUNK_BYTES = 1 << 20
_MAX_SIGNATURES = 4096


class ObjectPlace(Place):
    def __init__(self, uri: str, effort: Effort) -> None:
        """Lists the top of the prefix. A key is taken as written, with no percent-decoding."""
        scheme, authority, key = split_uri(uri)
        self.model = f"{scheme}://{authority}/{key}".removesuffix("/")
        self._bucket, self._effort = Bucket(scheme, authority, self.model), effort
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
                lambda store: store.list(self._prefix or None).collect(), self._effort
            )
            if not (files := self._files(found)):
                raise self._empty()
            self._everything = files
        return self._everything

    def top(self) -> Mapping[str, File]:
        if self._top is None:
            found = self._bucket.ask(
                lambda store: store.list_with_delimiter(self._prefix or None), self._effort
            )
            if not (files := self._files(found["objects"])) and not found["common_prefixes"]:
                raise self._empty()
            self._top = files
        return self._top

    def find(self, name: str) -> File | None:
        listed = self._everything is not None or (self._top is not None and "/" not in name)
        if name not in self._seen and not listed and is_key(name):
            self._seen.setdefault(name, self._bucket.head(self._prefix + name, name, self._effort))
        return self._seen.get(name)

    def reading(
        self, file: File, start: int, end: int, effort: Effort
    ) -> AbstractContextManager[Stream]:
        return self._ranges.reading(
            file._replace(name=self._prefix + file.name), start, end, effort
        )

    def close(self) -> None:
        self._bucket.close()

    def _adopt(self, key: str) -> bool:
        """Make it the entry, if it is an object."""
        folder, slash, name = key.rpartition("/")
        with suppress(Unauthorized):  # S3's answer for what is absent, to those who may not list.
            if file := self._bucket.head(key, name, self._effort):
                self._prefix, self.entry, self._seen = folder + slash, name, {name: file}
        return bool(self.entry)

    def _files(self, found: Iterable["ObjectMeta"]) -> dict[str, File]:
        listed = self._bucket.files(found, self._prefix, self._seen, self._effort)
        kept = {name: self._seen.setdefault(name, file) for name, file in listed.items()}
        return {name: file for name, file in kept.items() if file}

    def _empty(self) -> NotFound:
        return NotFound(f"There is nothing at {self.model!r}: check the path")


class Ranges:
    """Reads parts of a bucket's objects. A file's name is its whole key here."""

    def __init__(self, bucket: Bucket) -> None:
        self.latency = 0.0
        self._bucket, self._cloud, self._web = bucket, bucket.cloud, bucket.web
        self._signed: dict[str, tuple[str, float]] = {}
        self._by_url = True

    def reading(
        self, file: File, start: int, end: int, effort: Effort
    ) -> AbstractContextManager[Stream]:
        what = repr(self._bucket.root + file.name)

        def request(stack: ExitStack, position: int, silence: float) -> Receive:
            asked = (what, file, position, end, effort, silence)
            if self._by_url and (receive := self._through_url(stack, *asked)):
                return receive
            receive = self._through_obstore(*asked)
            self._by_url = False  # Only now, since what both ways refuse is no fault of URLs.
            return receive

        return resuming(what, request, start, effort)

    def _through_url(
        self,
        stack: ExitStack,
        what: str,
        file: File,
        start: int,
        end: int,
        effort: Effort,
        silence: float,
    ) -> Receive | None:
        """None if no URL can be made, or a fresh one is refused."""
        key = file.name
        headers = {**self._cloud.headers, **asking_for(start, end), "If-Match": f'"{file.tag}"'}
        for _ in range(2):  # A signature ends early with the temporary key that made it.
            if (url := self._url(key, effort, silence)) is None:
                break
            with ExitStack() as exchange:
                reply = self._web.ask(exchange, url, headers, effort, silence)
                self.latency = self._web.latency
                if reply.status in (404, 412, 416):
                    raise changed(what)
                if reply.status in (200, 206):
                    if reply.headers.get("x-goog-stored-content-encoding") == "gzip":
                        raise no_ranges(what)
                    if bare(reply.headers.get("ETag", file.tag)) != file.tag:
                        raise changed(what)
                    receive = reply.range_of(what, file, start, end)
                    stack.enter_context(exchange.pop_all())
                    return receive
            self._signed.pop(key, None)
        return None

    def _url(self, key: str, effort: Effort, silence: float) -> str | None:
        import obstore

        if not self._cloud.signs:
            return self._cloud.plain_url(key)
        url, until = self._signed.get(key, ("", 0.0))
        if time.time() >= until:
            # This may be a request to the cloud's identity service, which many roles may not make.
            sign = partial(obstore.sign, self._cloud.store(silence), "GET", key, _SIGNATURE_LIFE)
            try:
                url = str(self._bucket.outcome(started(sign), effort))
            except (Transient, Refused, WeightwireError):
                effort.pause(0)
                return None
            if not unquote(urlsplit(url).path).endswith(f"/{key}"):
                return None  # For Google, obstore leaves % unescaped, which names another object.
            if len(self._signed) >= _MAX_SIGNATURES:  # A vault is read for as long as a job runs.
                self._signed.clear()
            self._signed[key] = url, time.time() + _SIGN_AGAIN_SECONDS
        return url

    def _through_obstore(
        self,
        what: str,
        file: File,
        start: int,
        end: int,
        effort: Effort,
        silence: float,
    ) -> Receive:
        store, began = self._cloud.store(silence), time.monotonic()
        options: GetOptions = {"range": (start, end), "if_match": f'"{file.tag}"'}
        asked = started(lambda: store.get(file.name, options=options))
        try:
            reply = self._bucket.outcome(asked, effort)
        except Refused as refusal:
            gone = refusal.status in (404, 412, 416)
            raise (changed(what) if gone else explain(refusal, self._cloud, what)) from None
        seconds = time.monotonic() - began
        self.latency = min(self.latency or seconds, seconds)
        if (reply.meta["size"], bare(reply.meta["e_tag"]) or file.tag) != (file.size, file.tag):
            raise changed(what)
        chunks = iter(reply.stream(min_chunk_size=_CHUNK_BYTES))
        chunk, coming = memoryview(b""), started(lambda: next(chunks, b""))

        def receive(room: memoryview) -> int:
            nonlocal chunk, coming
            if not chunk:
                try:
                    chunk = memoryview(self._bucket.outcome(coming, effort))
                except Refused as refusal:  # obstore resumed by itself. Asking again says why.
                    raise Transient(f"the server answers {refusal}") from None
                coming = started(lambda: next(chunks, b""))
            count = min(len(room), len(chunk))
            room[:count], chunk = chunk[:count], chunk[count:]
            return count

        return receive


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
