"""Redis or Valkey as a backend: two hashes, and a channel on which a script tells of each change.

An object is its position in 16 digits, its format, a space and its data. A position is the server's
time in microseconds, so it keeps growing when the data is lost. Each message also names the
position before it, which shows up a flush.
"""

import re
import secrets
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.stores.certificates import parting_words, tls_problem
from weightwire.coordinator.stores.mirrored.backend import (
    FORMAT_VERSION,
    PART,
    REQUEST_SECONDS,
    Change,
    Listing,
    Misconfigured,
    check_format,
    role_of,
)
from weightwire.coordinator.stores.redis_url import RedisUrl
from weightwire.telemetry import printable

COMMANDS = "+eval +hget +hgetall +hkeys +hset +hdel +publish +subscribe +time +select"

_OF_A_CLUSTER = (redis.exceptions.ClusterDownError, redis.exceptions.AskError)
_WRITE = """
local hash, channel, name, over, data = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local none = '0000000000000000'
local held = redis.call('HGET', hash, name) or none
if over ~= '' and string.sub(held, 1, 16) ~= over then return 0 end
local before, time = redis.call('HGET', hash, 'position') or none, redis.call('TIME')
local position = string.format('%016.0f', math.max(time[1] * 1e6 + time[2], before + 1))
if data == '' then
    redis.call('HDEL', hash, name)
    redis.call('HSET', hash, 'position', position)
else
    redis.call('HSET', hash, name, position .. data, 'position', position)
end
redis.call('PUBLISH', channel, before .. name .. ' ' .. position .. data)
return 1
"""
_LIST = """
redis.call('PUBLISH', ARGV[1], ARGV[2])
return {redis.call('TIME')[1], redis.call('HGETALL', KEYS[1])}
"""
_DENIED = re.compile("ACL failure in script|user executing the script can't")
_LOGIN = re.compile(r"\bauth\b", re.IGNORECASE)
_UNFIT = re.compile("^MOVED |^CLUSTERDOWN |unknown command .EVAL")  # As older clients put it.
_HUNG_UP = re.compile("EOF occurred|Broken pipe|reset by peer")
_OBJECT = re.compile(rb"([0-9]{16})(?:([0-9]{1,9}) |\Z)")
_MESSAGE = re.compile(rb"([0-9]{16})([a-z0-9-]+) ")


class RedisBackend:
    pulse_seconds = 0.25
    max_packed_bytes = 128 << 20

    def __init__(self, url: RedisUrl) -> None:
        self._url, self._place = url, f"Redis at {url.address}"
        self._objects, self._parts = f"{url.prefix}:objects", f"{url.prefix}:parts"
        self._channel = f"{url.prefix}:changes:{url.database}"  # Databases share their channels.
        self._clock_offset = 0.0
        checked: dict[str, Any] = {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
        self._pool: Any = redis.ConnectionPool(
            connection_class=redis.Connection if url.tls is None else redis.SSLConnection,
            max_connections=1 << 16,
            host=url.address.host,
            port=url.address.port,
            db=url.database,
            protocol=2,
            credential_provider=_Login(url) if url.password or url.password_file else None,
            socket_timeout=REQUEST_SECONDS,
            socket_connect_timeout=REQUEST_SECONDS,
            retry=Retry(NoBackoff(), 0),
            **({} if url.tls is None else url.tls | checked),
        )
        self._client: Any = redis.Redis(connection_pool=self._pool)

    def follow(self) -> Generator[Listing | Change | None, None, None]:
        with self._subscription() as messages:
            # The mark divides the messages into those that the listing includes, and the rest.
            mark = secrets.token_hex(8).encode()
            now, fields = self._call("EVAL", _LIST, 1, self._objects, self._channel, mark)
            self._clock_offset = int(now) - time.monotonic()
            objects = dict(zip(fields[::2], fields[1::2], strict=True))
            position = self._change(b"", objects.pop(b"position", b"0" * 16)).position
            listed = [self._change(name, value) for name, value in objects.items()]
            while next(messages) != mark:
                pass
            yield Listing(listed, position)
            yield None
            for message in messages:
                if (head := _MESSAGE.match(message)) is None:
                    continue  # Another's mark.
                if int(head[1]) != position:
                    return
                change = self._change(head[2], message[head.end() :])
                position = change.position
                yield change

    def write(self, name: str, data: bytes | None, over: int | None) -> bool:
        if role_of(name) == PART:
            command = ("HDEL", name) if data is None else ("HSET", name, data)
            return bool(self._call(command[0], self._parts, *command[1:]))
        value = b"" if data is None else b"%d %b" % (FORMAT_VERSION, data)
        expected = "" if over is None else f"{over:016}"
        script = ("EVAL", _WRITE, 1, self._objects, self._channel)
        return bool(self._call(*script, name, expected, value))

    def read_part(self, name: str) -> bytes | None:
        part: bytes | None = self._call("HGET", self._parts, name)
        return part

    def list_parts(self) -> Sequence[str]:
        return [name.decode(errors="replace") for name in self._call("HKEYS", self._parts)]

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    def close(self) -> None:
        self._pool.disconnect(inuse_connections=False)

    def _change(self, name: bytes, value: bytes) -> Change:
        if (head := _OBJECT.match(value)) is None:
            raise self._not_ours()
        check_format(int(head[2] or 0), self._place)
        data = value[head.end() :] if head[2] else None
        return Change(name.decode(errors="replace"), int(head[1]), data)

    @contextmanager
    def _subscription(self) -> Iterator[Iterator[bytes]]:
        """On a bare connection, since the library's own would reconnect and hide the gap."""
        connection = self._pool.connection_class(**self._pool.connection_kwargs)
        try:
            with self._explained():
                connection.send_command("SUBSCRIBE", self._channel)
                connection.read_response()
                yield (reply[2] for reply in iter(connection.read_response, None))
        finally:
            connection.disconnect()

    def _call(self, *command: object) -> Any:
        with self._explained():
            return self._client.execute_command(*command)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (redis.RedisError, OSError) as error:
            # After a failover, the name may lead to another server.
            self._pool.disconnect(inuse_connections=False)
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> StoreError:
        text, place = str(error), self._place
        problem = tls_problem(text)
        if not problem and self._url.tls is not None and _HUNG_UP.search(text):
            problem = tls_problem(parting_words(self._url.address, self._url.tls))
        if problem:
            way_out = "check it, and the URL's `ssl_ca_certs` and `ssl_certfile`"
            return Misconfigured(f"{place} {problem}: {way_out}")
        if isinstance(error, redis.exceptions.NoPermissionError) or _DENIED.search(text):
            keys = f"{self._url.prefix}:*"
            return Misconfigured(
                f"{place} refused ({printable(text)}): give the user `~{keys} &{keys} {COMMANDS}`"
            )
        # A server that does not know AUTH quotes its arguments.
        is_about_login = isinstance(error, redis.ResponseError) and _LOGIN.search(text)
        if isinstance(error, redis.AuthenticationError) or is_about_login:
            has_one = self._url.password or self._url.password_file
            problem = "refused the user or the password" if has_one else "needs a password"
            return Misconfigured(f"{place} {problem}: write redis://[USER]:PASSWORD@HOST")
        if "WRONGTYPE" in text:
            return self._not_ours()
        cause = printable(text.rstrip("."))
        if isinstance(error, _OF_A_CLUSTER) or _UNFIT.search(text):
            return Misconfigured(
                f"{place} is a Cluster or a Sentinel, or has no scripts: name a single primary"
            )
        if isinstance(error, redis.ReadOnlyError):
            return StoreError(f"{place} is a read-only replica: name the primary")
        if isinstance(error, redis.ResponseError):
            return StoreError(f"{place} refused a command ({cause}): check its settings")
        cause = "no reply" if isinstance(error, redis.TimeoutError) else cause
        scheme = "redis:// if it has no TLS" if self._url.tls is not None else "rediss:// for TLS"
        return StoreError(f"{place} cannot be reached ({cause}): start it, or use {scheme}")

    def _not_ours(self) -> Misconfigured:
        return Misconfigured(
            f"{self._place} has another program's data under {self._url.prefix!r}: add "
            "?prefix=NAME to the URL"
        )


class _Login(redis.CredentialProvider):
    """A file is read for each new connection, so the password in it may rotate."""

    def __init__(self, url: RedisUrl) -> None:
        self._url = url

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        password = self._url.password
        if path := self._url.password_file:
            try:
                password = Path(path).read_text().strip()
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", "it is not text")
                raise Misconfigured(f"its `password_file` cannot be read ({cause})") from None
        return (self._url.user, password) if self._url.user else (password,)
