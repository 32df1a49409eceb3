"""Every setting, in one table: arguments win, then `WEIGHTWIRE_<NAME>`, aliases, and the default.

An invalid argument is an error. An invalid variable only warns, because platforms set variables
that nobody asked for: Kubernetes defines `WEIGHTWIRE_PORT` beside a Service named weightwire.
"""

import contextlib
import dataclasses
import difflib
import json
import logging
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from weightwire import aliases
from weightwire.addresses import Address, Addresses, parse_address, parse_host
from weightwire.errors import InvalidInput
from weightwire.rotating import parse_tokens, read_small_file, split_tokens

log = logging.getLogger(__name__)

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
_T = TypeVar("_T")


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


def _buffer_bytes(value: object) -> int:
    if (size := parse_size(value)) < MIN_BUFFER_BYTES:
        raise ValueError("expected at least 1MiB")
    return size


def _text(value: object) -> str:
    # Secrets and ConfigMaps often end in a newline that nobody meant.
    if not isinstance(value, str) or not value.strip():
        raise ValueError("expected a string that is not empty")
    return value.strip()


def _name(value: object) -> str:
    if len(name := _text(value)) > 256 or not name.isprintable():
        raise ValueError("expected at most 256 printable characters")
    return name


def _address(value: object) -> Address:
    return parse_address(str(value))


def _host(value: object) -> str:
    return parse_host(_text(value))


def _ports(value: object) -> range:
    if isinstance(value, range) and value:
        value = f"{value[0]}-{value[-1]}"
    match = re.fullmatch(r"([0-9]{1,5})(?: ?- ?([0-9]{1,5}))?", str(value).strip())
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise ValueError("expected a port or a range of ports, such as 9000 or 9000-9015")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _one_of(names: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        for name in names:
            if name.lower() == str(value).strip().lower():
                return name
        raise ValueError(f"expected one of {', '.join(names)}")

    return parse


def _items(value: object) -> list[str]:
    parts = value if isinstance(value, list | tuple) else str(value).split(",")
    return [item for part in parts if (item := str(part).strip())]


def _addresses(value: object) -> Addresses:
    items = [str(value)] if isinstance(value, Address) else _items(value)
    if not (addresses := Addresses(dict.fromkeys(map(parse_address, items)))):
        raise ValueError("expected HOST:PORT, or several with commas between")
    return addresses


def _upload_rate(value: object) -> int:
    if (rate := parse_size(str(value).strip().removesuffix("/s"))) < MIN_UPLOAD_RATE:
        raise ValueError("expected at least 1MB a second")
    return rate


def _levels(value: object) -> tuple[str, ...]:
    levels = tuple(_name(level).lower() for level in _items(value))
    if not 0 < len(levels) == len(set(levels)) <= MAX_LEVELS:
        raise ValueError(f"expected up to {MAX_LEVELS} different names, such as zone,rack,host")
    return levels


def _topology(value: object) -> Mapping[str, str]:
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
    return {_name(level).lower(): _name(place) for level, place in known.items() if place}


def _connections(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,3}", text := str(value).strip()) or not 1 <= int(text) <= 256:
        raise ValueError("expected a number from 1 to 256")
    return int(text)


def _path(value: object) -> str:
    if "\0" in (path := _text(os.fspath(value) if isinstance(value, os.PathLike) else value)):
        raise ValueError("expected a path")
    return os.path.expanduser(path)


def _token(value: object) -> str:
    return "\n".join(split_tokens(_text(value)))


def _cache_bytes(value: object) -> int:
    if not (size := parse_size(value)):
        raise ValueError("expected more than 0, such as 500GB")
    return size


def _origins(value: object) -> tuple[str, ...]:
    patterns = tuple(_items(value))
    if not all(re.match(r"(hf|s3|gs)://.|\*$", pattern) for pattern in patterns):
        raise ValueError("expected patterns such as hf://org/*,s3://bucket/models/*")
    return patterns


def _url(value: object) -> str:
    with contextlib.suppress(ValueError):  # Its text would quote the URL, which may be secret.
        parts = urlsplit(url := _text(value))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("expected a URL, such as http://localhost:8000/metrics")


def parse_device(value: object) -> str:
    device = str(value).strip().lower()
    if not re.fullmatch(r"cpu|(cuda|xpu)(:(0|[1-9][0-9]{0,2}))?", device):
        raise ValueError("expected cpu, cuda, xpu, or one device such as cuda:1")
    return device


def _flag(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("expected true or false")
    return word in ("1", "true", "yes", "on")


def _compile_caches(value: object) -> tuple[str, ...]:
    with contextlib.suppress(ValueError):
        return COMPILE_CACHES if _flag(value) else ()
    names = {item.lower() for item in _items(value)}
    if not names <= set(COMPILE_CACHES):
        raise ValueError(f"expected true, false, or some of {','.join(COMPILE_CACHES)}")
    return tuple(name for name in COMPILE_CACHES if name in names)


def _setting(
    default: _T,
    parse: Callable[[object], _T],
    shown: str,
    meaning: str,
    *,
    secret: bool = False,
    only_a_hint: bool = False,
) -> _T:
    metadata = {"parse": parse, "shown": shown, "meaning": meaning, "only_a_hint": only_a_hint}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Settings:
    server: Addresses = _setting(
        Addresses([Address("localhost", 8001)]),
        _addresses,
        "`localhost:8001`",
        "The coordinator, or several on one store with commas between. "
        "`load` and `fetch` warn and use storage when none can be reached.",
    )
    peers: tuple[Address, ...] = _setting(
        (),
        _addresses,
        "none",
        "Holders to dial in place of a coordinator, as `HOST:PORT` with commas between.",
    )
    host: str = _setting(
        "",
        _host,
        "the interface that reaches the coordinator",
        "The address of this machine that readers dial.",
    )
    port: range = _setting(
        range(1),
        _ports,
        "any free port",
        "The port that readers dial, or a range such as `9000-9015` for several ranks on a host.",
    )
    name: str = _setting(
        "", _name, "host name and pid", "How this process is shown in `status` and in errors."
    )
    transport: str = _setting(
        "auto",
        _one_of(TRANSPORTS),
        "`auto`",
        "`tcp`, `local` or `nixl` reads with that one alone, and serves with it and `tcp`.",
    )
    nixl_backend: str = _setting(
        "auto",
        _one_of(NIXL_BACKENDS),
        "`auto`",
        "`UCX` or `LIBFABRIC`, the same on both ends. `auto` is `LIBFABRIC` on EFA, else `UCX`.",
    )
    timeout: float = _setting(
        300.0, parse_seconds, "300", "The longest wait without progress, in seconds."
    )
    stall_timeout: float = _setting(
        5.0, parse_seconds, "5", "The silence after which one peer is dropped, in seconds."
    )
    dial_timeout: float = _setting(
        5.0, parse_seconds, "5", "The longest that one attempt to reach a holder takes, in seconds."
    )
    dial_backoff: float = _setting(
        0.1,
        parse_seconds,
        "0.1",
        "The pause before a holder is dialled again, in seconds. It doubles, up to 16 times this.",
    )
    max_upload_rate: int = _setting(
        0,
        _upload_rate,
        "none",
        "Bytes a second that this client serves over `tcp` to all its readers, at least `1MB`.",
    )
    selector: str = _setting(
        "balanced",
        _one_of(SELECTORS),
        "`balanced`",
        "How sources are chosen. Or `random`, `rendezvous_hash`, `load_aware`, `topology_aware`.",
    )
    topology: Mapping[str, str] | None = _setting(
        None,
        _topology,
        "Dynamo's folder",
        "This node's place, as `rack=r3,host=n7`, JSON or a dict. An invalid one only warns.",
        only_a_hint=True,
    )
    topology_levels: tuple[str, ...] = _setting(
        LEVELS, _levels, f"`{','.join(LEVELS)}`", "The levels of a place, broadest first."
    )
    load_metrics_url: str = _setting(
        "",
        _url,
        "none",
        "The engine's Prometheus page, whose KV-cache use counts as this holder's load.",
        secret=True,
    )
    buffer_bytes: int = _setting(
        256 << 20,
        _buffer_bytes,
        "`256MiB`",
        "Transfer buffers per client, at least `1MiB`. Strided, cast and CUDA tensors use them.",
    )
    staging_device: str = _setting(
        "cpu",
        parse_device,
        "`cpu`",
        "Where snapshots and staged pulls live. Or a GPU: `cuda`, `xpu`, or as `cuda:1`.",
    )
    storage_connections: int = _setting(
        16, _connections, "16", "How many ranges one pull reads from a remote origin at once."
    )
    cache_dir: str = _setting(
        "",
        _path,
        "`~/.cache/weightwire`",
        "Where `seed` keeps its files, and `fetch` those of an object store.",
    )
    cache_bytes: int = _setting(
        0, _cache_bytes, "half of that disk", "The limit on the size of `cache_dir`."
    )
    archive: str = _setting(
        "",
        _path,
        "none",
        "Where `save` writes, and every verb also looks: a folder, or `s3://`, `gs://` or `az://`.",
    )
    compile_caches: tuple[str, ...] = _setting(
        (),
        _compile_caches,
        "`false`",
        "Shares [compile caches](compile-caches.md), which are code: `true`, or as `torch,triton`.",
    )
    token: str = _setting(
        "",
        _token,
        "none",
        "The secret that all share, or this process's own under [rules](security.md#rules).",
        secret=True,
    )
    token_file: str = _setting(
        "", _path, "none", "A file that holds the token, read again when it changes. `token` wins."
    )
    insecure: bool = _setting(
        False, _flag, "`false`", "Allows listening beyond loopback with no token."
    )
    tls_ca: str = _setting(
        "",
        _path,
        "none",
        "The authorities that certify the coordinator and holders, as PEM. "
        "Any `tls_*` setting makes [TLS](tls.md) required.",
    )
    tls_cert: str = _setting("", _path, "none", "This process's certificate and its chain, as PEM.")
    tls_key: str = _setting("", _path, "in `tls_cert`", "That certificate's private key, as PEM.")
    tls_client_ca: str = _setting(
        "", _path, "none", "Mutual TLS: admits only callers whom these authorities certify."
    )
    tls_name: str = _setting(
        "",
        _text,
        "the host that is dialled",
        "The name that the certificates of the coordinator and of holders must have.",
    )
    metrics_port: range = _setting(
        range(0),
        _ports,
        "none",
        "Where a client serves [metrics](monitoring.md), or a range for several ranks on a host.",
    )
    metrics_token_file: str = _setting(
        "", _path, "none", "A file with a token that opens the metrics, and nothing else."
    )
    log_format: str = _setting(
        "text", _one_of(("text", "json")), "`text`", "Or `json`, for one object on each line."
    )
    http: Address | None = _setting(
        None,
        _address,
        "none",
        "Where the coordinator serves its page, metrics, health and readiness, as `HOST:PORT`.",
    )
    access: str = _setting(
        "", _path, "none", "The coordinator's file of [rules](security.md#rules) by model."
    )
    origins: tuple[str, ...] = _setting(
        (),
        _origins,
        "none",
        "What the coordinator downloads for stock clients: `*`, or as `hf://org/*,s3://bucket/*`.",
    )
    store: str = _setting(
        "sqlite://",
        _text,
        "`sqlite://`",
        "The coordinator's [store](stores.md): in memory, or `sqlite://PATH`, "
        "`redis://HOST`, `rediss://HOST` or `kubernetes://NAMESPACE`.",
        secret=True,
    )
    lease: float = _setting(
        24.0,
        parse_seconds,
        "24",
        "How long the coordinator counts a silent holder or reader, in seconds. "
        "A version with no holder is forgotten after 15 leases.",
    )
    stale_after: float = _setting(
        90.0,
        parse_seconds,
        "90",
        "The `lease` of [ModelExpress](migrating.md) sources and workers, in seconds.",
    )
    forget_after: float = _setting(
        3600.0,
        parse_seconds,
        "3600",
        "How long the coordinator keeps their stale sources and released versions, in seconds.",
    )

    @classmethod
    def gather(cls, arguments: Mapping[str, object]) -> "Settings":
        """Combine arguments with the environment. An argument of `None` counts as not given."""
        choices = choose(arguments)
        for origin, (shown, why) in choices.ignored.items():
            log.warning("Ignoring %s=%s: %s", origin, shown, why)
        defaults: dict[str, Any] = {"name": f"{socket.gethostname()}-{os.getpid()}"}
        return cls(**defaults | choices.values)

    @property
    def requires_tls(self) -> bool:
        return any((self.tls_ca, self.tls_cert, self.tls_key, self.tls_client_ca, self.tls_name))

    def require_protection(self, who: str, ip: str) -> None:
        """Call before listening on an address that is not loopback."""
        if not self.token and not self.insecure:
            raise InvalidInput(
                f"{who} would listen on {ip} with no token: set the `token` setting "
                "(WEIGHTWIRE_TOKEN) on every process, or `insecure` (WEIGHTWIRE_INSECURE=1) "
                "on a network that you trust"
            )


_FIELDS = {field.name: field for field in dataclasses.fields(Settings)}


class Ignored(NamedTuple):
    shown: str
    why: str


class Choices(NamedTuple):
    """An origin is the name of a variable, or for an argument that of its setting."""

    values: dict[str, Any]
    origins: dict[str, str]
    """By setting."""
    ignored: dict[str, Ignored]
    """By origin."""


def choose(arguments: Mapping[str, object]) -> Choices:
    """For each setting, the first valid value that is given."""
    for name in arguments.keys() - _FIELDS.keys():
        near = difflib.get_close_matches(name, _FIELDS, n=1)
        hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(_FIELDS)}"
        raise InvalidInput(f"There is no setting {name!r}: {hint}")

    values, origins, ignored = choices = Choices({}, {}, {})
    for name, field in _FIELDS.items():
        for origin, given in _candidates(name, arguments.get(name)):
            try:
                row = aliases.ROW_OF.get(origin)
                if (value := row.convert(str(given)) if row else given) is None:
                    continue
                value = field.metadata["parse"](value)
                if name == "token_file" and "token" not in values:
                    values["token"] = "\n".join(parse_tokens(read_small_file(value)))
            except ValueError as error:
                shown = shown_as(name, given)
                if origin == name and not field.metadata["only_a_hint"]:
                    raise InvalidInput(f"The setting {name}={shown} is invalid: {error}") from None
                ignored[origin] = Ignored(shown, str(error))
            else:
                values[name], origins[name] = value, origin
                break
    if "token" in origins:
        origins["token_file"] = origins["token"]
        values.pop("token_file", None)
    return choices


def shown_as(name: str, value: object) -> str:
    """A value of this setting, for a message."""
    return aliases.shown(value) if _FIELDS[name].repr else "<hidden>"


def _candidates(name: str, argument: object) -> Iterator[tuple[str, object]]:
    if argument is not None:
        yield name, argument
    if text := os.environ.get(variable := f"WEIGHTWIRE_{name.upper()}"):
        yield variable, text
    for alias, row in aliases.ROW_OF.items():
        if row.setting == name and (text := aliases.given(alias)):
            yield alias, text


def timeout_argument(timeout: object, settings: Settings) -> float:
    """A verb's own `timeout`, which unlike the setting may be 0: try once, and do not wait."""
    try:
        return settings.timeout if timeout is None else parse_seconds(timeout, allow_zero=True)
    except ValueError as error:
        raise InvalidInput(f"timeout={timeout!r} is invalid: {error}") from None
