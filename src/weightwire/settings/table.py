"""Every setting, in one table: arguments win, then `WEIGHTWIRE_<NAME>`, aliases, and the default.

An invalid argument is an error. An invalid variable only warns, because platforms set variables
that nobody asked for: Kubernetes defines `WEIGHTWIRE_PORT` beside a Service named weightwire.
"""

import dataclasses
import difflib
import logging
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from weightwire import aliases
from weightwire.addresses import Address, Addresses
from weightwire.errors import InvalidInput
from weightwire.rotating import parse_tokens, read_small_file
from weightwire.settings import parsers

log = logging.getLogger(__name__)

_T = TypeVar("_T")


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
        parsers.parse_addresses,
        "`localhost:8001`",
        "The coordinator, or several on one store with commas between. "
        "`load` and `fetch` warn and use storage when none can be reached.",
    )
    peers: tuple[Address, ...] = _setting(
        (),
        parsers.parse_addresses,
        "none",
        "Holders to dial in place of a coordinator, as `HOST:PORT` with commas between.",
    )
    host: str = _setting(
        "",
        parsers.parse_one_host,
        "the interface that reaches the coordinator",
        "The address of this machine that readers dial.",
    )
    port: range = _setting(
        range(1),
        parsers.parse_ports,
        "any free port",
        "The port that readers dial, or a range such as `9000-9015` for several ranks on a host.",
    )
    name: str = _setting(
        "",
        parsers.parse_name,
        "host name and pid",
        "How this process is shown in `status` and in errors.",
    )
    transport: str = _setting(
        "auto",
        parsers.one_of(parsers.TRANSPORTS),
        "`auto`",
        "`tcp`, `local` or `nixl` reads with that one alone, and serves with it and `tcp`.",
    )
    nixl_backend: str = _setting(
        "auto",
        parsers.one_of(parsers.NIXL_BACKENDS),
        "`auto`",
        "`UCX` or `LIBFABRIC`, the same on both ends. `auto` is `LIBFABRIC` on EFA, else `UCX`.",
    )
    timeout: float = _setting(
        300.0, parsers.parse_seconds, "300", "The longest wait without progress, in seconds."
    )
    stall_timeout: float = _setting(
        5.0, parsers.parse_seconds, "5", "The silence after which one peer is dropped, in seconds."
    )
    dial_timeout: float = _setting(
        5.0,
        parsers.parse_seconds,
        "5",
        "The longest that one attempt to reach a holder takes, in seconds.",
    )
    dial_backoff: float = _setting(
        0.1,
        parsers.parse_seconds,
        "0.1",
        "The pause before a holder is dialled again, in seconds. It doubles, up to 16 times this.",
    )
    max_upload_rate: int = _setting(
        0,
        parsers.parse_upload_rate,
        "none",
        "Bytes a second that this client serves over `tcp` to all its readers, at least `1MB`.",
    )
    selector: str = _setting(
        "balanced",
        parsers.one_of(parsers.SELECTORS),
        "`balanced`",
        "How sources are chosen. Or `random`, `rendezvous_hash`, `load_aware`, `topology_aware`.",
    )
    topology: Mapping[str, str] | None = _setting(
        None,
        parsers.parse_topology,
        "Dynamo's folder",
        "This node's place, as `rack=r3,host=n7`, JSON or a dict. An invalid one only warns.",
        only_a_hint=True,
    )
    topology_levels: tuple[str, ...] = _setting(
        parsers.LEVELS,
        parsers.parse_levels,
        f"`{','.join(parsers.LEVELS)}`",
        "The levels of a place, broadest first.",
    )
    load_metrics_url: str = _setting(
        "",
        parsers.parse_url,
        "none",
        "The engine's Prometheus page, whose KV-cache use counts as this holder's load.",
        secret=True,
    )
    buffer_bytes: int = _setting(
        256 << 20,
        parsers.parse_buffer_bytes,
        "`256MiB`",
        "Transfer buffers per client, at least `1MiB`. Strided, cast and CUDA tensors use them.",
    )
    staging_device: str = _setting(
        "cpu",
        parsers.parse_device,
        "`cpu`",
        "Where snapshots and staged pulls live. Or a GPU: `cuda`, `xpu`, or as `cuda:1`.",
    )
    storage_connections: int = _setting(
        16,
        parsers.parse_connections,
        "16",
        "How many ranges one pull reads from a remote origin at once.",
    )
    cache_dir: str = _setting(
        "",
        parsers.parse_path,
        "`~/.cache/weightwire`",
        "Where `seed` keeps its files, and `fetch` those of an object store.",
    )
    cache_bytes: int = _setting(
        0, parsers.parse_cache_bytes, "half of that disk", "The limit on the size of `cache_dir`."
    )
    archive: str = _setting(
        "",
        parsers.parse_path,
        "none",
        "Where `save` writes, and every verb also looks: a folder, or `s3://`, `gs://` or `az://`.",
    )
    compile_caches: tuple[str, ...] = _setting(
        (),
        parsers.parse_compile_caches,
        "`false`",
        "Shares [compile caches](compile-caches.md), which are code: `true`, or as `torch,triton`.",
    )
    token: str = _setting(
        "",
        parsers.parse_token,
        "none",
        "The secret that all share, or this process's own under [rules](security.md#rules).",
        secret=True,
    )
    token_file: str = _setting(
        "",
        parsers.parse_path,
        "none",
        "A file that holds the token, read again when it changes. `token` wins.",
    )
    insecure: bool = _setting(
        False, parsers.parse_flag, "`false`", "Allows listening beyond loopback with no token."
    )
    tls_ca: str = _setting(
        "",
        parsers.parse_path,
        "none",
        "The authorities that certify the coordinator and holders, as PEM. "
        "Any `tls_*` setting makes [TLS](tls.md) required.",
    )
    tls_cert: str = _setting(
        "", parsers.parse_path, "none", "This process's certificate and its chain, as PEM."
    )
    tls_key: str = _setting(
        "", parsers.parse_path, "in `tls_cert`", "That certificate's private key, as PEM."
    )
    tls_client_ca: str = _setting(
        "",
        parsers.parse_path,
        "none",
        "Mutual TLS: admits only callers whom these authorities certify.",
    )
    tls_name: str = _setting(
        "",
        parsers.parse_text,
        "the host that is dialled",
        "The name that the certificates of the coordinator and of holders must have.",
    )
    metrics_port: range = _setting(
        range(0),
        parsers.parse_ports,
        "none",
        "Where a client serves [metrics](monitoring.md), or a range for several ranks on a host.",
    )
    metrics_token_file: str = _setting(
        "",
        parsers.parse_path,
        "none",
        "A file with a token that opens the metrics, and nothing else.",
    )
    log_format: str = _setting(
        "text",
        parsers.one_of(("text", "json")),
        "`text`",
        "Or `json`, for one object on each line.",
    )
    http: Address | None = _setting(
        None,
        parsers.parse_one_address,
        "none",
        "Where the coordinator serves its page, metrics, health and readiness, as `HOST:PORT`.",
    )
    access: str = _setting(
        "",
        parsers.parse_path,
        "none",
        "The coordinator's file of [rules](security.md#rules) by model.",
    )
    origins: tuple[str, ...] = _setting(
        (),
        parsers.parse_origins,
        "none",
        "What the coordinator downloads for stock clients: `*`, or as `hf://org/*,s3://bucket/*`.",
    )
    store: str = _setting(
        "memory://",
        parsers.parse_text,
        "`memory://`",
        "The coordinator's [store](stores.md). Or `sqlite://PATH`, "
        "`redis://HOST`, `rediss://HOST` or `kubernetes://NAMESPACE`.",
        secret=True,
    )
    lease: float = _setting(
        24.0,
        parsers.parse_seconds,
        "24",
        "How long the coordinator counts a silent holder or reader, in seconds. "
        "A version with no holder is forgotten after 15 leases.",
    )
    stale_after: float = _setting(
        90.0,
        parsers.parse_seconds,
        "90",
        "The `lease` of [ModelExpress](migrating.md) sources and workers, in seconds.",
    )
    forget_after: float = _setting(
        3600.0,
        parsers.parse_seconds,
        "3600",
        "How long the coordinator keeps their stale sources and released versions, in seconds.",
    )

    @classmethod
    def gather(cls, arguments: Mapping[str, object]) -> "Settings":
        """Combine arguments with the environment. An argument of `None` counts as not given."""
        choices = choose(arguments)
        for origin, (shown, why) in choices.ignored.items():
            log.warning("Ignoring %s=%s: %s", origin, shown, why)
        for variable, meant in _misspelt_variables():
            log.warning("Ignoring %s: did you mean %s?", aliases.shown(variable), meant)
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


def _misspelt_variables() -> Iterator[tuple[str, str]]:
    """Only near misses, for Kubernetes defines many beside a Service named weightwire."""
    for variable in list(os.environ):
        name = variable.removeprefix("WEIGHTWIRE_").lower()
        if variable.startswith("WEIGHTWIRE_") and name not in _FIELDS:
            for near in difflib.get_close_matches(name, _FIELDS, n=1, cutoff=0.8):
                yield variable, f"WEIGHTWIRE_{near.upper()}"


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
        return (
            settings.timeout if timeout is None else parsers.parse_seconds(timeout, allow_zero=True)
        )
    except ValueError as error:
        raise InvalidInput(f"timeout={timeout!r} is invalid: {error}") from None
