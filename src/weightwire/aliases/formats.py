"""From ModelExpress's formats to ours.

Each raises `ValueError` for a text that is invalid, and gives `None` for one that asks for nothing.
"""

import logging
import os
import re

from weightwire.addresses import parse_address

OFF, ON = ("0", "false", "no", "off"), ("1", "true", "yes", "on")

_LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}


def server(text: str) -> str:
    if text.lower().startswith("https://"):  # Dropping that would send the token in the clear.
        raise ValueError("expected http://HOST:PORT or HOST:PORT, and the `tls_*` settings for TLS")
    return str(parse_address(re.sub(r"(?i)^(http://|dns:///)", "", text).rstrip("/")))


def port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError("expected a port, from 0 to 65535")
    return int(text)


def items(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.split(","))))


def is_off(text: str) -> bool:
    if text.lower() not in ON + OFF:
        raise ValueError("expected 1 or 0")
    return text.lower() in OFF


def token_file(text: str) -> str | None:
    """Charts name it whether or not they mount it, and the stock client then sends no token."""
    try:
        os.stat(os.path.expanduser(text))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        pass  # Reading it says why.
    return text


def cache_dir(text: str) -> str:
    """Theirs is laid out as the Hub's cache, and often is that cache, so ours keeps to a corner."""
    return os.path.join(text, "weightwire")


def checkpoint(text: str) -> str | None:
    """A Hub name says no more than the engine's own flags do, and would lose their revision."""
    return text if "://" in text or os.path.isabs(text) else None


def nics(text: str) -> tuple[str, ...] | None:
    if text.lower() in ("auto", *ON, *OFF):
        return None
    names = items(text)
    if not names or not all(re.fullmatch(r"[\w.-]+(:[0-9]+)?", name) for name in names):
        raise ValueError("expected auto, or NICs such as mlx5_0,mlx5_1")
    return names


def backend(text: str) -> str | None:
    kubernetes = dict.fromkeys(("kubernetes", "k8s", "crd"), "kubernetes")
    return (kubernetes | {"redis": "redis", "k8s-service": "k8s-service"}).get(text.lower())


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,5}", text):
        raise ValueError("expected a whole number of seconds")
    return float(text)


def log_format(text: str) -> str | None:
    return "json" if text.lower() == "json" else None


def log_level(text: str) -> int:
    if text.lower() not in _LOG_LEVELS:
        raise ValueError(f"expected one of {', '.join(_LOG_LEVELS)}")
    return _LOG_LEVELS[text.lower()]
