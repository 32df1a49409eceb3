"""Reading the clouds' variables. No error quotes one, for it may hold a secret."""

import os
import re

from weightwire.errors import InvalidInput

_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:(?P<port>\d{1,5}))?(/[\w.~%-]+)*", re.ASCII | re.I
)


def variable(*names: str) -> str:
    """The first that is not empty."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def flag(name: str) -> bool:
    return variable(name).lower() in ("1", "true", "on", "yes", "y")


def secret_in(text: str, variables: str) -> str:
    """Without the newline that a mounted file often leaves on it."""
    if not re.fullmatch(r"[ -~]*", text := text.strip()):
        raise InvalidInput(f"A credential has a character that none may have: check {variables}")
    return text


def endpoint_in(url: str, variables: str) -> str:
    url = url.rstrip("/")
    if url and not ((parts := _ENDPOINT.fullmatch(url)) and 0 < int(parts["port"] or 1) < 1 << 16):
        raise InvalidInput(
            f"The endpoint is not of the form http(s)://HOST[:PORT][/PATH]: correct {variables}"
        )
    return url
