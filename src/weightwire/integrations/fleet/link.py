"""JSON over HTTP to one engine. It follows no redirect and uses no proxy, as it carries a key."""

import http.client
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from weightwire.errors import InvalidInput, NotFound, Unauthorized, Unavailable, WeightwireError

_MAX_ANSWER_BYTES = 64 << 20
_CONNECT_SECONDS = 10.0


class Refused(WeightwireError):
    """The engine answered, with an error."""


class Link:
    def __init__(self, url: object, api_key: str | None, timeout: float) -> None:
        try:
            text = url.strip() if isinstance(url, str) else ""
            parts = urlsplit(text if "://" in text else f"http://{text}")
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            self._host = ""
        if not (self._host and parts.scheme in ("http", "https")) or "@" in parts.netloc:
            shown = repr(str(url).rpartition("@")[2][:200])
            raise InvalidInput(f"{shown} is not an engine's URL: give one like http://host:8000")
        self._root = parts.path.rstrip("/").removesuffix("/v1")  # As OpenAI's clients are given it.
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self._is_secure, self._timeout = parts.scheme == "https", timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key is not None:
            if not (
                isinstance(api_key, str) and api_key.isascii() and api_key.strip().isprintable()
            ):
                raise InvalidInput("`api_key` must be one line of ASCII text")
            self._headers["Authorization"] = f"Bearer {api_key.strip()}"

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def post(self, path: str, body: object = None) -> Any:
        return self._call("POST", path, json.dumps(body or {}).encode())

    def _call(self, method: str, path: str, body: bytes | None) -> Any:
        kind = http.client.HTTPSConnection if self._is_secure else http.client.HTTPConnection
        route, seconds = path.partition("?")[0], min(self._timeout, _CONNECT_SECONDS)
        try:
            with closing(kind(self._host, self._port, timeout=seconds)) as connection:
                connection.connect()
                connection.sock.settimeout(self._timeout)
                connection.request(method, self._root + path, body, self._headers)
                response = connection.getresponse()
                text = response.read(_MAX_ANSWER_BYTES).decode(errors="replace")
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise Unavailable(
                f"{route} gave no answer ({str(error) or type(error).__name__}): check the URL, "
                "and the engine's log"
            ) from None
        try:
            answer = json.loads(text)
        except (ValueError, RecursionError):
            answer = text
        if response.status == http.client.OK:
            return answer
        said = f"{route} answered {response.status} ({_message_in(answer)[:2000]})"
        if response.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
            raise Unauthorized(f"{said}: pass `api_key`, which for SGLang is its --admin-api-key")
        raise (NotFound if response.status == http.client.NOT_FOUND else Refused)(said)


def _message_in(answer: object) -> str:
    while isinstance(answer, dict):
        keys = ("error", "error_message", "message", "detail")
        answer = next(filter(None, map(answer.get, keys)), None) or json.dumps(answer)
    return str(answer)
