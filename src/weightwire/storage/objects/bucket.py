"""Asking one bucket through obstore, with retries, in whichever region it turns out to be."""

import importlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, TypeVar

from weightwire.errors import InvalidInput, Unavailable, WeightwireError
from weightwire.storage.base import File
from weightwire.storage.http.client import HttpClient
from weightwire.storage.objects.clouds.amazon import Amazon
from weightwire.storage.objects.clouds.azure import Azure
from weightwire.storage.objects.clouds.base import Cloud, Store
from weightwire.storage.objects.clouds.google import Google
from weightwire.storage.objects.refusals import Refused, explain, translate
from weightwire.storage.retrier import Retrier, Verb

if TYPE_CHECKING:
    from obstore import GetResult, ObjectMeta

_CLOUDS: dict[str, Callable[[str], Cloud]] = {"s3": Amazon, "gs": Google, "az": Azure}
_T = TypeVar("_T")
_first_user: dict[str, int] = {}


class Bucket:
    """For any thread. Making one looks for a credential, which may take the network."""

    def __init__(self, scheme: str, authority: str, uri: str) -> None:
        """`uri` is the part of it that the user named, for messages."""
        require_packages(scheme)
        require_unforked()
        self.root, self.uri = f"{scheme}://{authority}/", uri
        self.cloud, self.http = _CLOUDS[scheme](authority), HttpClient()

    def ask(self, question: Callable[[Store], _T], retrier: Retrier) -> _T:
        """A read, of which no refusal is expected."""
        return self.keep_trying(
            repr(self.uri), lambda silence: self.once(question, retrier, silence), retrier
        )

    def once(
        self, question: Callable[[Store], _T], retrier: Retrier, silence: float, sent_bytes: int = 0
    ) -> _T:
        """One attempt. It may raise `Transient` or `Refused`."""
        store = self.cloud.store(min(silence, max(retrier.unanswered, 1.0)), sent_bytes)
        answer = self.outcome(started(lambda: question(store)), retrier)
        retrier.unanswered = retrier.patience  # From now on silence is no wrong address.
        return answer

    def keep_trying(
        self, what: str, attempt: Callable[[float], _T], retrier: Retrier, verb: Verb = "read"
    ) -> _T:
        """As `Retrier` does. It also follows the bucket to its region, and explains a refusal."""
        region = self.cloud.region
        try:
            try:
                return retrier.keep_trying(what, attempt, verb)
            except Refused as refusal:
                if refusal.status not in (301, 400) or self._find_region(retrier) == region:
                    raise
            return retrier.keep_trying(what, attempt, verb)
        except Refused as refusal:
            raise explain(refusal, self.cloud, what, verb) from None

    def outcome(self, call: Future[_T], retrier: Retrier) -> _T:
        """Wait for a call of obstore. It cannot be interrupted, so a cancelled one is left."""
        from obstore.exceptions import BaseError

        over = threading.Event()
        call.add_done_callback(lambda _: over.set())
        retrier.wait_for(over)
        try:
            return call.result()
        except (BaseError, OSError, ValueError) as error:
            raise translate(str(error), self.cloud, self.uri) from None

    def head(self, key: str, name: str, retrier: Retrier) -> File | None:
        """None also where the bucket is absent."""

        def head(store: Store) -> "GetResult | None":
            with suppress(FileNotFoundError):
                return store.get(key, options={"head": True})
            return None

        found = self.ask(head, retrier)
        return None if found is None or is_directory(found) else self.file(name, found.meta)

    def files(
        self,
        found: Iterable["ObjectMeta"],
        prefix: str,
        known: Mapping[str, File | None],
        retrier: Retrier,
    ) -> dict[str, File | None]:
        """A listing, by name below the prefix. What is `known` stands, and None is no file."""
        listed = {
            meta["path"].removeprefix(prefix): meta
            for meta in found
            if meta["path"].startswith(prefix)
        }
        folders = {name.rpartition("/")[0] for name in listed}
        files: dict[str, File | None] = {}
        for name, meta in listed.items():
            if name in known:
                files[name] = known[name]
            elif meta["size"]:
                files[name] = self.file(name, meta)
            elif not (name in folders or name.endswith("_$folder$")):
                # obstore drops the slash that tells a folder's marker from an empty file.
                files[name] = self.head(meta["path"], name, retrier)
        return files

    def delete(self, keys: Sequence[str], retrier: Retrier, silence: float) -> None:
        """One attempt, for as many as the cloud deletes at once."""
        if self.cloud.signs or not isinstance(self.cloud, Azure):
            self.once(lambda store: store.delete(keys), retrier, silence)
            return
        # obstore sends Azure a batch even of one, and Azurite fails those that have a SAS.
        (key,) = keys
        with ExitStack() as stack:
            url, headers = self.cloud.plain_url(key), self.cloud.headers
            reply = self.http.ask(
                stack, url, headers, retrier, silence, method="DELETE", follow=False
            )
            text = reply.body().decode(errors="replace")
        if reply.status >= 300:
            raise Refused(reply.status, text)

    def file(self, name: str, meta: "ObjectMeta") -> File:
        if not (tag := bare(meta["e_tag"])) or not (tag.isascii() and tag.isprintable()):
            raise Unavailable(
                f"{self.cloud.endpoint} gives no ETag for {meta['path']!r}, so a change in it "
                "would go unseen: check any proxy on the way"
            )
        return File(name, meta["size"], tag)

    def close(self) -> None:
        self.http.close()
        self.cloud.close()

    def _find_region(self, retrier: Retrier) -> str:
        """S3 tells anybody where a bucket is, in a header that obstore does not pass on."""
        if not isinstance(cloud := self.cloud, Amazon):
            return cloud.region

        def attempt(silence: float) -> str:
            url = cloud.plain_url("").removesuffix("/")
            with ExitStack() as stack:
                reply = self.http.ask(stack, url, {}, retrier, silence, method="HEAD", follow=False)
                return reply.headers.get("x-amz-bucket-region", cloud.region)

        cloud.move_to(retrier.keep_trying(repr(self.uri), attempt))
        return cloud.region


def require_packages(scheme: str) -> None:
    for package in ("obstore", "botocore") if scheme == "s3" else ("obstore",):
        try:
            importlib.import_module(package)
        except ImportError:
            raise InvalidInput(
                f"Using {scheme}:// needs {package}: install the extra `cloud`, with "
                "`pip install 'weightwire[cloud]'`"
            ) from None


def require_unforked() -> None:
    if _first_user.setdefault("pid", os.getpid()) != os.getpid():
        raise InvalidInput(
            "This process was forked from one that had used an object store, and obstore "
            "would hang in it: start it with spawn"
        )


def is_directory(reply: "GetResult") -> bool:
    """As Azure's hierarchical namespace shows one."""
    return reply.attributes.get("hdi_isfolder") == "true"


def is_key(text: str) -> bool:
    """Whether obstore can address it."""
    return not (
        {"", ".", ".."} & {*text.split("/")} or re.search("[\0-\x1f\x7f\ud800-\udfff]", text)
    )


def bare(etag: str | None) -> str:
    """Azure lists an ETag without the quotes that it has in a header."""
    return (etag or "").removeprefix("W/").strip('"')


def started(call: Callable[[], _T]) -> Future[_T]:
    """A call of obstore, on a thread of its own.

    An executor would refuse it from a thread that outlives the main one, as a last write does.
    """
    from obstore.exceptions import BaseError

    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except (BaseError, OSError, ValueError, WeightwireError) as error:
            future.set_exception(error)
        finally:
            if not future.done():  # Such as a panic, which the thread prints as it ends.
                future.set_exception(Unavailable("obstore failed unexpectedly: see standard error"))

    threading.Thread(target=run, name="weightwire-objects", daemon=False).start()
    return future
