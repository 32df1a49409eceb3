"""A prefix in S3, Google Cloud Storage or Azure Blob Storage.

obstore lists and signs. The bytes come through `Web` wherever a URL is enough to get them, because
obstore copies them, and neither obeys Retry-After nor shows it.
"""

import importlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import unquote, urlsplit

from weightwire.errors import InvalidInput, NotFound, Unauthorized, Unavailable, WeightwireError
from weightwire.storage.base import File, Place, Stream
from weightwire.storage.clouds import Amazon, Azure, Cloud, Google, Store
from weightwire.storage.effort import Effort, Receive, Transient, changed, resuming
from weightwire.storage.proxies import proxy_refusal
from weightwire.storage.web import Web, asking_for

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta

_USUAL_SCHEME = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gs"),
    **dict.fromkeys(("az", "azure", "abfs", "abfss"), "az"),
}
SCHEMES = tuple(_USUAL_SCHEME)

_CLOUDS: dict[str, Callable[[str], Cloud]] = {"s3": Amazon, "gs": Google, "az": Azure}
_SIGNATURE_LIFE = timedelta(hours=1)
_SIGN_AGAIN_SECONDS = 1800
_CHUNK_BYTES = 1 << 20
_T = TypeVar("_T")
_first_user: dict[str, int] = {}


class _Refused(Exception):
    """An answer that asking again will not change. What it means depends on the question."""

    def __init__(self, status: int, text: str) -> None:
        code = re.search(r"<Code>(\w{1,64})</Code>", text, re.ASCII)
        self.status, self.code = status, code[1] if code else ""
        super().__init__(f"{status} {self.code}".strip())


class ObjectPlace(Place):
    def __init__(self, uri: str, effort: Effort) -> None:
        """Lists the top of the prefix. A key is taken as written, with no percent-decoding."""
        scheme, authority, key = _split(uri)
        for package in ("obstore", "botocore") if scheme == "s3" else ("obstore",):
            try:
                importlib.import_module(package)
            except ImportError:
                raise InvalidInput(
                    f"Reading {scheme}:// needs {package}: install the extra `cloud`, with "
                    "`pip install 'weightwire[cloud]'`"
                ) from None
        if _first_user.setdefault("pid", os.getpid()) != os.getpid():
            raise InvalidInput(
                "This process was forked from one that had read an object store, and obstore "
                "would hang in it: start it with spawn"
            )
        self._root = f"{scheme}://{authority}/"
        self.model = (self._root + key).removesuffix("/")
        self._cloud, self._effort, self._web = _CLOUDS[scheme](authority), effort, Web()
        self._prefix = f"{key}/" if key else ""
        self._seen: dict[str, File | None] = {}
        self._top: dict[str, File] | None = None
        self._everything: dict[str, File] | None = None
        self._signed: dict[str, tuple[str, float]] = {}
        self._by_url = True
        try:
            self.top()
        except (NotFound, Unauthorized):  # One object may be readable with no right to list.
            if not key or uri.endswith("/") or not self._adopt(key):
                raise

    def everything(self) -> Mapping[str, File]:
        if self._everything is None:
            found = self._ask(lambda store: store.list(self._prefix or None).collect())
            if not (files := self._files(found)):
                raise self._empty()
            self._everything = files
        return self._everything

    def top(self) -> Mapping[str, File]:
        if self._top is None:
            found = self._ask(lambda store: store.list_with_delimiter(self._prefix or None))
            if not (files := self._files(found["objects"])) and not found["common_prefixes"]:
                raise self._empty()
            self._top = files
        return self._top

    def find(self, name: str) -> File | None:
        listed = self._everything is not None or (self._top is not None and "/" not in name)
        if name not in self._seen and not listed and _is_key(name):
            self._seen.setdefault(name, self._head(self._prefix + name, name))
        return self._seen.get(name)

    def reading(
        self, file: File, start: int, end: int, effort: Effort
    ) -> AbstractContextManager[Stream]:
        what = repr(self._root + self._prefix + file.name)

        def request(stack: ExitStack, position: int, silence: float) -> Receive:
            asked = (stack, what, file, position, end, effort, silence)
            if self._by_url and (receive := self._through_url(*asked)):
                return receive
            receive = self._through_obstore(*asked)
            self._by_url = False  # Only now, since what both ways refuse is no fault of URLs.
            return receive

        return resuming(what, request, start, effort)

    def close(self) -> None:
        self._web.close()
        self._cloud.close()

    def _adopt(self, key: str) -> bool:
        """Make it the entry, if it is an object."""
        folder, slash, name = key.rpartition("/")
        with suppress(Unauthorized):  # S3's answer for what is absent, to those who may not list.
            if file := self._head(key, name):
                self._prefix, self.entry, self._seen = folder + slash, name, {name: file}
        return bool(self.entry)

    def _files(self, found: Iterable["ObjectMeta"]) -> dict[str, File]:
        listed = {
            meta["path"].removeprefix(self._prefix): meta
            for meta in found
            if meta["path"].startswith(self._prefix)
        }
        folders = {name.rpartition("/")[0] for name in listed}
        for name, meta in listed.items():
            if meta["size"]:
                self._seen.setdefault(name, self._file(name, meta))
            elif not (name in self._seen or name in folders or name.endswith("_$folder$")):
                # obstore drops the slash that tells a folder's marker from an empty file.
                self._seen.setdefault(name, self._head(meta["path"], name))
        return {name: file for name in listed if (file := self._seen.get(name))}

    def _file(self, name: str, meta: "ObjectMeta") -> File:
        if not (tag := _bare(meta["e_tag"])) or not (tag.isascii() and tag.isprintable()):
            raise Unavailable(
                f"{self._cloud.endpoint} gives no ETag for {meta['path']!r}, so a change in it "
                "would go unseen: check any proxy on the way"
            )
        return File(name, meta["size"], tag)

    def _head(self, key: str, name: str) -> File | None:
        def head(store: Store) -> "GetResult | None":
            with suppress(FileNotFoundError):
                return store.get(key, options={"head": True})
            return None

        found = self._ask(head)
        if found is None or found.attributes.get("hdi_isfolder") == "true":
            return None
        return self._file(name, found.meta)

    def _empty(self) -> NotFound:
        return NotFound(f"There is nothing at {self.model!r}: check the path")

    def _ask(self, question: Callable[[Store], _T], *, may_move: bool = True) -> _T:
        def attempt(silence: float) -> _T:
            store = self._cloud.store(min(silence, max(self._effort.unanswered, 1.0)))
            with ExitStack() as stack:
                return self._outcome(_worker(stack).submit(question, store), self._effort)

        try:
            return self._effort.keep_trying(repr(self.model), attempt)
        except _Refused as refusal:
            if not (may_move and refusal.status in (301, 400) and self._follow_region()):
                raise self._explain(refusal, repr(self.model)) from None
        return self._ask(question, may_move=False)

    def _follow_region(self) -> bool:
        """S3 tells anybody where a bucket is, in a header that obstore does not pass on."""
        if not isinstance(cloud := self._cloud, Amazon):
            return False

        def attempt(silence: float) -> str:
            url = cloud.plain_url("").removesuffix("/")
            with ExitStack() as stack:
                reply = self._web.ask(
                    stack, url, {}, self._effort, silence, method="HEAD", follow=False
                )
                return reply.headers.get("x-amz-bucket-region", cloud.region)

        before = cloud.region
        cloud.move_to(self._effort.keep_trying(repr(self.model), attempt))
        return cloud.region != before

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
        key = self._prefix + file.name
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
                        raise _no_ranges(what)
                    if _bare(reply.headers.get("ETag", file.tag)) != file.tag:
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
                with ExitStack() as stack:
                    url = str(self._outcome(_worker(stack).submit(sign), effort))
            except (Transient, _Refused, WeightwireError):
                effort.pause(0)
                return None
            if not unquote(urlsplit(url).path).endswith(f"/{key}"):
                return None  # For Google, obstore leaves % unescaped, which names another object.
            self._signed[key] = url, time.time() + _SIGN_AGAIN_SECONDS
        return url

    def _through_obstore(
        self,
        stack: ExitStack,
        what: str,
        file: File,
        start: int,
        end: int,
        effort: Effort,
        silence: float,
    ) -> Receive:
        store, worker, began = self._cloud.store(silence), _worker(stack), time.monotonic()
        asked = worker.submit(
            store.get,
            self._prefix + file.name,
            options={"range": (start, end), "if_match": f'"{file.tag}"'},
        )
        try:
            reply = self._outcome(asked, effort)
        except _Refused as refusal:
            gone = refusal.status in (404, 412, 416)
            raise (changed(what) if gone else self._explain(refusal, what)) from None
        seconds = time.monotonic() - began
        self.latency = min(self.latency or seconds, seconds)
        if (reply.meta["size"], _bare(reply.meta["e_tag"]) or file.tag) != (file.size, file.tag):
            raise changed(what)
        chunks = iter(reply.stream(min_chunk_size=_CHUNK_BYTES))
        chunk, coming = memoryview(b""), worker.submit(next, chunks, b"")

        def receive(room: memoryview) -> int:
            nonlocal chunk, coming
            if not chunk:
                try:
                    chunk = memoryview(self._outcome(coming, effort))
                except _Refused as refusal:  # obstore resumed by itself. Asking again says why.
                    raise Transient(f"the server answers {refusal}") from None
                coming = worker.submit(next, chunks, b"")
            count = min(len(room), len(chunk))
            room[:count], chunk = chunk[:count], chunk[count:]
            return count

        return receive

    def _outcome(self, call: Future[_T], effort: Effort) -> _T:
        """Wait for a call of obstore. It cannot be interrupted, so a cancelled one is left."""
        from obstore.exceptions import BaseError

        over = threading.Event()
        call.add_done_callback(lambda _: over.set())
        effort.wait_for(over)
        try:
            return call.result()
        except (BaseError, OSError, ValueError) as error:
            raise self._translate(str(error)) from None

    def _translate(self, text: str) -> Exception:
        """obstore tells most failures apart only in its text, which may quote a signature."""
        cloud = self._cloud
        found = re.search(r"non-2xx status code: (\d{3})", text)
        status = int(found[1]) if found else 0
        if status == 407 or "proxy authorization required" in text.lower():
            return proxy_refusal()
        if status in (408, 429) or (status >= 500 and status != 501):
            return Transient(f"the server answers {status}")
        if re.match(r"Generic \w+ error: .{0,20}(token|'az |Azure CLI)", text):
            if "Error performing POST" not in text:  # The last resort, a metadata server, is a GET.
                return cloud.no_credential()
            if not status:
                return Transient("the service that gives tokens does not answer", answered=False)
            return Unauthorized(
                f"The login for {self.model!r} is refused ({status}): log in again, correct the "
                f"client's id and secret, or set {cloud.credentials}"
            )
        if status or "redirect without LOCATION" in text:
            return _Refused(status or 301, text)
        if "InvalidCertificate" in text:
            return Unavailable(
                f"The certificate of {cloud.endpoint} is refused: name its authority in "
                "SSL_CERT_FILE"
            )
        if "error sending request" in text:
            return Transient(f"{cloud.endpoint} does not answer", answered=False)
        if "HTTP error" in text:
            return Transient("its reply broke off")
        if "non-partial response" in text:
            return _no_ranges(repr(self.model))
        if re.search("empty path segment|illegal character sequence", text):
            return InvalidInput(
                f"A key under {self.model!r} has an empty part, a part of dots or a control "
                "character: rename it, or name a narrower prefix"
            )
        return Unavailable(
            f"{cloud.endpoint} does not answer as an object store would: check {cloud.settings}"
        )

    def _explain(self, refusal: _Refused, what: str) -> WeightwireError:
        cloud = self._cloud
        bucket = f"{cloud.noun} {cloud.bucket!r}"
        if refusal.code in ("InvalidObjectState", "BlobArchived"):
            return Unavailable(f"{what} is archived ({refusal}): restore it first")
        if refusal.code == "RequestTimeTooSkewed":
            return Unauthorized(f"{what} is refused ({refusal}): correct this machine's clock")
        if refusal.status in (401, 403) or re.search("Token|^(Invalid)?Authentic", refusal.code):
            whom = "anonymous readers" if cloud.anonymous else "this credential"
            return Unauthorized(
                f"{what} is refused to {whom} ({refusal}): give one that may list and read it in "
                f"{cloud.credentials}"
            )
        if refusal.status == 404:
            return NotFound(
                f"The {bucket} does not exist at {cloud.endpoint}: check its name, and "
                f"{cloud.settings}"
            )
        if isinstance(cloud, Amazon) and (
            refusal.status == 301 or re.search("HeaderMalformed|Location", refusal.code)
        ):
            return InvalidInput(
                f"The {bucket} is not in the region {cloud.region!r}: set AWS_REGION to its own"
            )
        return InvalidInput(
            f"{cloud.endpoint} rejects the request for {what} ({refusal}): check the URI, and "
            f"{cloud.settings}"
        )


def _split(uri: str) -> tuple[str, str, str]:
    scheme, _, rest = uri.partition("://")
    authority, _, key = rest.rstrip("/").partition("/")
    if scheme.lower() not in SCHEMES or not authority or (key and not _is_key(key)):
        raise InvalidInput(
            f"{uri!r} does not name objects: write s3://, gs:// or az:// and then BUCKET/PATH, "
            "with no empty part, part of dots or control character"
        )
    return _USUAL_SCHEME[scheme.lower()], authority, key


def _is_key(text: str) -> bool:
    """Whether obstore can address it."""
    return not (
        {"", ".", ".."} & {*text.split("/")} or re.search("[\0-\x1f\x7f\ud800-\udfff]", text)
    )


def _bare(etag: str | None) -> str:
    """Azure lists an ETag without the quotes that it has in a header."""
    return (etag or "").removeprefix("W/").strip('"')


def _worker(stack: ExitStack) -> ThreadPoolExecutor:
    worker = ThreadPoolExecutor(1, "weightwire-objects")
    stack.callback(worker.shutdown, wait=False, cancel_futures=True)
    return worker


def _no_ranges(what: str) -> Unavailable:
    return Unavailable(
        f"The server of {what} ignores ranges: store it without Content-Encoding, and check any "
        "proxy on the way"
    )
