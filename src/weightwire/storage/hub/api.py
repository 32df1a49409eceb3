"""The requests to the Hub, with the token and the variables of `huggingface_hub`.

The library's own calls would not do: they cannot read a range into place, some have no deadline,
and their errors differ with its version.
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput, NotFound, Unauthorized, Unavailable, WeightwireError
from weightwire.storage.base import File, Stream
from weightwire.storage.http.client import HttpClient, Reply, asking_for, without_secrets
from weightwire.storage.hub.address import COMMIT
from weightwire.storage.hub.cache import Tree, checked_tree
from weightwire.storage.retrier import Receive, Retrier, Transient, resuming

_MAX_REPLY_BYTES = 64 << 20
_MAX_PAGES = 1000
_CHECK_SECONDS = 0.1
_NEXT_PAGE = re.compile(r'<[^<>?]*\?([^<>]*)>\s*;\s*rel="?next"?')


class HubApi:
    def __init__(self, repository: str) -> None:
        from huggingface_hub import constants  # Slow to import, and a folder does not need it.
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        self.endpoint: str = constants.ENDPOINT.rstrip("/")
        self.offline: bool = constants.HF_HUB_OFFLINE
        self.cache_folder: str = constants.HF_HUB_CACHE
        self.http = HttpClient()
        self._repository, self._shown = repository, f"The Hub model {repository!r}"
        self._headers = {} if self.offline else build_hf_headers(library_name="weightwire")
        if not all(value.isascii() and value.isprintable() for value in self._headers.values()):
            raise InvalidInput("The Hub's token has characters that no token has: check HF_TOKEN")
        # Where the Hub sent us for each file. Asking it again for every range would meet its limit.
        self._locations: dict[str, str] = {}
        self._locating: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def commit_of(self, revision: str, retrier: Retrier) -> str:
        """A file's headers name the commit, even if it is absent, and do not count as API calls."""

        def look(silence: float) -> str:
            url = self._file_url(revision, "config.json")
            with ExitStack() as stack:
                ask = partial(self.http.ask, method="HEAD", follow=False)
                reply = ask(stack, url, self._headers, retrier, silence)
            return reply.headers.get("X-Repo-Commit", "")

        self._require_online()
        if not COMMIT.fullmatch(commit := retrier.keep_trying(self._shown, look)):
            url = self._api_url("revision", revision) + "?expand=sha"
            info = self._json(url, revision, retrier)[0]
            commit = str(info.get("sha")) if isinstance(info, dict) else ""
        if not COMMIT.fullmatch(commit):
            raise Unavailable(
                f"The Hub named no commit for {self._repository!r}: check HF_ENDPOINT"
            )
        return commit

    def tree(self, commit: str, retrier: Retrier) -> Tree:
        self._require_online()
        url = self._api_url("tree", commit) + "?recursive=true"
        tree: Tree = {}
        try:
            for _ in range(_MAX_PAGES):
                page, url = self._json(url, commit, retrier)
                tree |= {str(e["path"]): _tree_entry(e) for e in page if e["type"] == "file"}
                if not url:
                    return checked_tree(tree)
        except (KeyError, TypeError, ValueError):
            pass  # As below.
        raise Unavailable(f"{self._shown} has a list of files that is unusable: check HF_ENDPOINT")

    def reading(
        self, commit: str, name: str, file: File, start: int, end: int, retrier: Retrier
    ) -> AbstractContextManager[Stream]:
        """A commit's files never change, so the address is all the pin that is needed."""
        what, url = f"{name!r} of the Hub model {self._repository!r}", self._file_url(commit, name)

        def request(stack: ExitStack, position: int, silence: float) -> Receive:
            def ask(address: str) -> Reply:
                headers = self._headers_for(address) | asking_for(position, end)
                return self.http.ask(stack, address, headers, retrier, silence)

            with _in_turn(self._locating[url], retrier, silence):
                if is_first := url not in self._locations:
                    reply = ask(url)
                    if reply.status in (200, 206):
                        self._locations[url] = reply.url
            if not is_first:
                reply = ask(location := self._locations.get(url, url))
                if reply.status not in (200, 206) and location != url:
                    self._locations.pop(url, None)
                    raise Transient(f"its signed address was refused ({reply.status})")
            if reply.status not in (200, 206):
                raise self._refusal(reply, commit, name)
            return reply.range_of(what, file, position, end)

        self._require_online()
        return resuming(what, request, start, retrier)

    def _json(self, url: str, revision: str, retrier: Retrier) -> tuple[Any, str]:
        """Also returns the address of the next page, if there is one."""

        def get(silence: float) -> tuple[Any, str]:
            with ExitStack() as stack:
                reply = self.http.ask(stack, url, self._headers_for(url), retrier, silence)
                if reply.status != 200:
                    raise self._refusal(reply, revision)
                body = reply.body(_MAX_REPLY_BYTES)
            try:
                value = parse_json(body)
            except ValueError:
                raise Unavailable(
                    f"What answers at {urlsplit(url).hostname} is not the Hub: check HF_ENDPOINT, "
                    "and any proxy on the way"
                ) from None
            link = _NEXT_PAGE.search(reply.headers.get("Link", ""))
            # A mirror passes on the Hub's own links, and only the endpoint was named by the user.
            return value, urljoin(url, f"?{link[1]}") if link else ""

        return retrier.keep_trying(self._shown, get)

    def _refusal(self, reply: Reply, revision: str, name: str = "") -> WeightwireError:
        code, status = reply.headers.get("X-Error-Code", ""), reply.status
        has_token = without_secrets(self._headers) != self._headers
        if code == "GatedRepo":
            remedy = "with the account of your HF_TOKEN" if has_token else "and set HF_TOKEN"
            return Unauthorized(f"{self._shown} is gated: accept its terms on its page, {remedy}")
        if code == "RevisionNotFound":
            return NotFound(f"{self._shown} has no revision {revision!r}: check its branches")
        if code == "EntryNotFound" or (status == 404 and name and not code):
            return NotFound(f"{self._shown} lacks {name!r} at {revision}: check HF_ENDPOINT")
        # The Hub answers 401 to a stranger, so as not to reveal which private models there are.
        if status == 404 or (status == 401 and not has_token):
            return NotFound(
                f"There is no folder {self._repository!r}, and no Hub model of that name that you "
                "may see: check the name, or set HF_TOKEN if it is private"
            )
        if status in (401, 403):
            return Unauthorized(
                f"The Hub refuses {self._repository!r} ({status}): check that HF_TOKEN is valid, "
                "and may read it"
            )
        return Unavailable(f"The Hub answers {status} for {self._repository!r}: check HF_ENDPOINT")

    def _require_online(self) -> None:
        if self.offline:
            raise Unavailable(
                f"{self._shown} is not whole in the cache, and HF_HUB_OFFLINE is set: unset that, "
                "or start a peer that has it"
            )

    def _headers_for(self, url: str) -> dict[str, str]:
        is_hub = urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]
        return dict(self._headers) if is_hub else without_secrets(self._headers)

    def _api_url(self, route: str, revision: str) -> str:
        return f"{self.endpoint}/api/models/{self._repository}/{route}/{quote(revision, safe='')}"

    def _file_url(self, revision: str, name: str) -> str:
        path = f"{quote(revision, safe='')}/{quote(name, errors='replace')}"
        return f"{self.endpoint}/{self._repository}/resolve/{path}"


@contextmanager
def _in_turn(lock: threading.Lock, retrier: Retrier, seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    while not lock.acquire(timeout=_CHECK_SECONDS):
        retrier.pause(0)
        if time.monotonic() > deadline:
            raise Transient("the Hub has not said where it is")
    try:
        yield
    finally:
        lock.release()


def _tree_entry(listed: dict[str, Any]) -> dict[str, Any]:
    entry = {"size": listed["size"], "blob_id": listed.get("oid", "")}
    if large := listed.get("lfs"):
        entry |= {"lfs_sha256": large["oid"], "lfs_size": large["size"]}
    return entry | ({"xet_hash": listed["xetHash"]} if listed.get("xetHash") else {})
