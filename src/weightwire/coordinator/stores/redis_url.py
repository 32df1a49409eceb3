"""What a `redis://` URL says. No error quotes it, for any part may be a misplaced password."""

import re
import ssl
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from weightwire.addresses import Address
from weightwire.errors import InvalidInput

SCHEMES = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}

_PORT = 6379
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_OPTIONS = ("prefix", "password_file", *_TLS_OPTIONS)
_FORM = (
    "write it as redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE][?OPTION=VALUE], with any of "
    "/?#@[] in the password percent-encoded"
)


class RedisUrl(NamedTuple):
    address: Address
    database: int
    prefix: str
    user: str
    password: str
    password_file: str
    tls: dict[str, Any] | None

    def __repr__(self) -> str:
        return f"RedisUrl({self.address})"


def parse_url(url: str) -> RedisUrl:
    try:
        parts = urlsplit(url.encode().decode())  # A variable may have bytes that are no UTF-8.
        host, port = parts.hostname, _PORT if parts.port is None else parts.port
        options = dict(parse_qsl(parts.query, keep_blank_values=True))
        database = re.fullmatch("(?:/([0-9]{1,9})?)?", parts.path)
        if not (host and port and database) or "#" in url or not host.encode("idna"):
            raise ValueError
    except ValueError:
        raise InvalidInput(f"The store's URL is not valid: {_FORM}") from None
    if options.keys() - _OPTIONS:
        raise InvalidInput(f"The store's URL has an unknown option: use {', '.join(_OPTIONS)}")
    if not re.fullmatch("[A-Za-z0-9_.:-]{1,100}", prefix := options.get("prefix", "weightwire")):
        raise InvalidInput("The store's `prefix` must be 1 to 100 letters, digits or any of _.:-")
    files = {name: options[name] for name in _TLS_OPTIONS if name in options}
    if files and not SCHEMES[parts.scheme]:
        raise InvalidInput(f"The store's URL has TLS options: begin it with {parts.scheme}s://")
    if parts.username and parts.password is None and "password_file" not in options:
        raise InvalidInput(f"The store's URL has no colon before its password: {_FORM}")
    _check_files(files)
    return RedisUrl(
        Address(host, port),
        int(database[1] or 0),
        prefix,
        unquote(parts.username or ""),
        unquote(parts.password or ""),
        options.get("password_file", ""),
        files if SCHEMES[parts.scheme] else None,
    )


def _check_files(files: dict[str, str]) -> None:
    context, tried = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "`ssl_ca_certs`"
    try:
        if "ssl_ca_certs" in files:
            context.load_verify_locations(files["ssl_ca_certs"])
        if files.keys() - {"ssl_ca_certs"}:
            tried = "`ssl_certfile` and its key"
            # With no password, OpenSSL would ask the terminal for one.
            context.load_cert_chain(files.get("ssl_certfile", ""), files.get("ssl_keyfile"), "")
    except (OSError, ValueError) as error:
        is_unread = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
        cause = getattr(error, "strerror", "") if is_unread else "it is not what it should be"
        raise InvalidInput(
            f"The store's {tried} cannot be used ({cause}): name PEM files with no passphrase"
        ) from None
