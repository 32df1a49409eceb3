"""The kinds of value that settings take. Each raises `ValueError`, saying what it expected."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping
from urllib.parse import urlsplit

from weightwire.addresses import Address, Addresses, parse_address, parse_host
from weightwire.rotating import split_tokens

TRANSPORTS = ("auto", "tcp", "local", "nixl")
NIXL_BACKENDS = ("auto", "UCX", "LIBFABRIC")
SELECTORS = ("balanced", "random", "rendezvous_hash", "load_aware", "topology_aware")
LEVELS = ("region", "zone", "datacenter", "block", "rack", "host", "numa")
COMPILE_CACHES = ("torch", "triton", "deep_gemm", "flashinfer", "tilelang", "cute", "tvm_ffi")
MAX_SECONDS = 30 * 86400
MIN_BUFFER_BYTES = 1 << 20
MIN_UPLOAD_RATE = 1_000_000  # Below this, many readers would each take the holder for silent.
MAX_LEVELS = 32

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_seconds(value: object, *, allow_zero: bool = False) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = -1
    if not (0 <= seconds <= MAX_SECONDS and (seconds or allow_zero)):
        least = "from 0" if allow_zero else "above 0 and"
        raise ValueError(f"expected a number of seconds {least} up to {MAX_SECONDS} (30 days)")
    return seconds


def parse_size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([kmgt]i?)?b?", str(value).strip().lower())
    if not match:
        raise ValueError("expected a number of bytes, such as 268435456 or 256MiB")
    return int(float(match[1]) * _UNITS[match[2] or ""])


def parse_buffer_bytes(value: object) -> int:
    if (size := parse_size(value)) < MIN_BUFFER_BYTES:
        raise ValueError("expected at least 1MiB")
    return size


def parse_text(value: object) -> str:
    # Secrets and ConfigMaps often end in a newline that nobody meant.
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected a string that is not empty")
    return value.strip()


def parse_name(value: object) -> str:
    if len(name := parse_text(value)) > 256 or not name.isprintable():
        raise ValueError("expected at most 256 printable characters")
    return name


def parse_one_address(value: object) -> Address:
    return parse_address(str(value))


def parse_one_host(value: object) -> str:
    return parse_host(parse_text(value))


def parse_ports(value: object) -> range:
    if isinstance(value, range) and value:
        value = f"{value[0]}-{value[-1]}"
    match = re.fullmatch(r"([0-9]{1,5})(?: ?- ?([0-9]{1,5}))?", str(value).strip())
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise ValueError("expected a port or a range of ports, such as 9000 or 9000-9015")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def one_of(names: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        for name in names:
            if name.lower() == str(value).strip().lower():
                return name
        raise ValueError(f"expected one of {', '.join(names)}")

    return parse


def _items(value: object) -> list[str]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return [item for part in parts if (item := str(part).strip())]


def parse_addresses(value: object) -> Addresses:
    items = [str(value)] if isinstance(value, Address) else _items(value)
    if not (addresses := Addresses(dict.fromkeys(map(parse_address, items)))):
        raise ValueError("expected HOST:PORT, or several with commas between")
    return addresses


def parse_upload_rate(value: object) -> int:
    if (rate := parse_size(str(value).strip().removesuffix("/s"))) < MIN_UPLOAD_RATE:
        raise ValueError("expected at least 1MB a second")
    return rate


def parse_levels(value: object) -> tuple[str, ...]:
    levels = tuple(parse_name(level).lower() for level in _items(value))
    if not 0 < len(levels) == len(set(levels)) <= MAX_LEVELS:
        raise ValueError(f"expected up to {MAX_LEVELS} different names, such as zone,rack,host")
    return levels


def parse_topology(value: object) -> Mapping[str, str]:
    expected = ValueError('expected rack=r3,host=n7 or {"rack": "r3", "host": "n7"}')
    if isinstance(value, str) and value.strip().startswith("{"):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise expected from None
    elif isinstance(value, str) and all("=" in item for item in _items(value)):
        value = dict(item.split("=", 1) for item in _items(value))
    if not isinstance(value, Mapping):
        raise expected
    if not all(place is None or type(place) in (str, int) for place in value.values()):
        raise expected
    # A template leaves a level empty on a node that lacks its label.
    known = {level: str(place).strip() for level, place in value.items() if place is not None}
    return {parse_name(level).lower(): parse_name(place) for level, place in known.items() if place}


def parse_connections(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text := str(value).strip()) or not 1 <= int(text) <= 256:
        raise ValueError("expected a number from 1 to 256")
    return int(text)


def parse_path(value: object) -> str:
    if "\0" in (path := parse_text(os.fspath(value) if isinstance(value, os.PathLike) else value)):
        raise ValueError("expected a path")
    return os.path.expanduser(path)


def parse_token(value: object) -> str:
    return "\n".join(split_tokens(parse_text(value)))


def parse_cache_bytes(value: object) -> int:
    if not (size := parse_size(value)):
        raise ValueError("expected more than 0, such as 500GB")
    return size


def parse_origins(value: object) -> tuple[str, ...]:
    patterns = tuple(_items(value))
    if not all(re.match(r"(hf|s3|gs)://.|\*$", pattern) for pattern in patterns):
        raise ValueError("expected patterns such as hf://org/*,s3://bucket/models/*")
    return patterns


def parse_url(value: object) -> str:
    with contextlib.suppress(ValueError):  # Its text would quote the URL, which may be secret.
        parts = urlsplit(url := parse_text(value))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("expected a URL, such as http://localhost:8000/metrics")


def parse_device(value: object) -> str:
    device = str(value).strip().lower()
    if not re.fullmatch(r"cpu|(cuda|xpu)(:(0|[1-9][0-9]{0,2}))?", device):
        raise ValueError("expected cpu, cuda, xpu, or one device such as cuda:1")
    return device


def parse_flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def parse_compile_caches(value: object) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        return COMPILE_CACHES if parse_flag(value) else ()
    names = {item.lower() for item in _items(value)}
    if not names <= set(COMPILE_CACHES):
        raise ValueError(f"expected true, false, or some of {','.join(COMPILE_CACHES)}")
    return tuple(name for name in COMPILE_CACHES if name in names)
