"""Reading a range of one object.

obstore only signs. The bytes come through our own client wherever a URL is enough to get them,
because obstore copies them, and neither obeys Retry-After nor shows it.
"""

import time
from contextlib import AbstractContextManager, ExitStack
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from weightwire.errors import WeightwireError
from weightwire.storage.base import File, Stream
from weightwire.storage.http.client import asking_for, no_ranges
from weightwire.storage.objects.bucket import Bucket, bare, started
from weightwire.storage.objects.refusals import Refused, explain
from weightwire.storage.retrier import Receive, Retrier, Transient, changed, resuming

if TYPE_CHECKING:
    from obstore import GetOptions

_SIGNATURE_LIFE = timedelta(hours=1)
_SIGN_AGAIN_SECONDS = 1800
_CHUNK_BYTES = 1 << 20
_MAX_SIGNATURES = 4096


class Ranges:
    """Reads parts of a bucket's objects. A file's name is its whole key here."""

    def __init__(self, bucket: Bucket) -> None:
        self.latency = 0.0
        self._bucket, self._cloud, self._http = bucket, bucket.cloud, bucket.http
        self._signed: dict[str, tuple[str, float]] = {}
        self._by_url = True

    def reading(
        self, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        what = repr(self._bucket.root + file.name)

        def request(stack: ExitStack, position: int, silence: float) -> Receive:
            asked = (what, file, position, end, retrier, silence)
            if self._by_url and (receive := self._through_url(stack, *asked)):
                return receive
            receive = self._through_obstore(*asked)
            self._by_url = False  # Only now, since what both ways refuse is no fault of URLs.
            return receive

        return resuming(what, request, start, retrier)

    def _through_url(
        self,
        stack: ExitStack,
        what: str,
        file: File,
        start: int,
        end: int,
        retrier: Retrier,
        silence: float,
    ) -> Receive | None:
        """None if no URL can be made, or a fresh one is refused."""
        key = file.name
        headers = {**self._cloud.headers, **asking_for(start, end), "If-Match": f'"{file.tag}"'}
        for _ in range(2):  # A signature ends early with the temporary key that made it.
            if (url := self._url(key, retrier, silence)) is None:
                break
            with ExitStack() as exchange:
                reply = self._http.ask(exchange, url, headers, retrier, silence)
                self.latency = self._http.latency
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

    def _url(self, key: str, retrier: Retrier, silence: float) -> str | None:
        import obstore

        if not self._cloud.signs:
            return self._cloud.plain_url(key)
        url, until = self._signed.get(key, ("", 0.0))
        if time.time() >= until:
            # This may be a request to the cloud's identity service, which many roles may not make.
            sign = partial(obstore.sign, self._cloud.store(silence), "GET", key, _SIGNATURE_LIFE)
            try:
                url = str(self._bucket.outcome(started(sign), retrier))
            except (Transient, Refused, WeightwireError):
                retrier.pause(0)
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
        retrier: Retrier,
        silence: float,
    ) -> Receive:
        store, began = self._cloud.store(silence), time.monotonic()
        options: GetOptions = {"range": (start, end), "if_match": f'"{file.tag}"'}
        asked = started(lambda: store.get(file.name, options=options))
        try:
            reply = self._bucket.outcome(asked, retrier)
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
                    chunk = memoryview(self._bucket.outcome(coming, retrier))
                except Refused as refusal:  # obstore resumed by itself. Asking again says why.
                    raise Transient(f"the server answers {refusal}") from None
                coming = started(lambda: next(chunks, b""))
            count = min(len(room), len(chunk))
            room[:count], chunk = chunk[:count], chunk[count:]
            return count

        return receive
