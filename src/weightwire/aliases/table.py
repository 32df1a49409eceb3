"""Each variable that ModelExpress's users set: what it stands for here, or why nothing."""

from collections.abc import Callable
from typing import NamedTuple

from weightwire.addresses import parse_host
from weightwire.aliases import formats


class Row(NamedTuple):
    names: tuple[str, ...]
    """Of several for one setting, the first wins."""
    note: str = ""
    setting: str = ""
    target: str = ""
    """What it stands for, if that is not a setting."""
    convert: Callable[[str], object] = str
    gives_way_to: str = ""
    """A variable that overrides a `target`."""
    lacks: Callable[[str], bool] = lambda text: False
    """Whether this value asks for something that weightwire does not do."""
    way_out: str = ""

    @property
    def equivalent(self) -> str:
        return f"`{self.setting}`" if self.setting else self.target


def _unless(*harmless: str) -> Callable[[str], bool]:
    return lambda text: text.lower() not in harmless


def _only(*words: str) -> Callable[[str], bool]:
    return lambda text: text.lower() in words


_CONNECTION = (
    Row(
        ("MODEL_EXPRESS_URL", "MX_SERVER_ADDRESS"),
        "`http://` is dropped, and `https://` is invalid.",
        setting="server",
        convert=formats.server,
    ),
    Row(("MX_WORKER_HOST",), "Holders also listen on it, so it must be local.", setting="host"),
    Row(
        ("MX_AUTH_TOKEN_PATH",),
        "A missing file means no token. It may be the pod's service-account token.",
        setting="token_file",
        convert=formats.token_file,
    ),
    # `offer` binds these two, so a holder's own `port` must not.
    Row(
        ("MX_WORKER_GRPC_PORT",),
        "Only stock peers dial it. weightwire's own readers dial the `port` setting.",
        target="`port` of `modelexpress.offer`",
        convert=formats.port,
    ),
    Row(
        ("MX_METADATA_PORT",),
        target="`metadata_port` of `modelexpress.offer`",
        convert=formats.port,
    ),
    Row(
        ("MX_P2P_METADATA",),
        "`0` means true.",
        target="`central` of `modelexpress.offer`",
        convert=formats.is_off,
    ),
    # Not `peers`: their Service leads to the stock protocol's port, where no holder of ours is.
    Row(
        ("MX_METADATA_BACKEND",),
        "With `k8s-service`, weightwire's own readers need `peers` and `port`. `redis` and "
        "`kubernetes` choose the store, which starts empty.",
        target="`service` of `modelexpress.offer` and `.pull`, or the default of `serve --store`",
        convert=formats.backend,
    ),
    Row(
        ("MX_K8S_SERVICE_PATTERN",),
        "It counts only with `k8s-service`, and may hold `{rank}`.",
        target="the name in `service`",
    ),
    Row(
        ("MODEL_EXPRESS_LOG_LEVEL",),
        "An engine or a program keeps its own logging.",
        target="the log level of the `weightwire` command",
        convert=formats.log_level,
    ),
)

_LOADING = (
    Row(
        ("MX_MODEL_URI",),
        "It counts if it is a URI or an absolute path, and the engine's model is not in a bucket.",
        target="`checkpoint` of `--model-loader-extra-config`",
        convert=formats.checkpoint,
    ),
    Row(
        ("MX_MODEL_REVISION",),
        "Not needed: a version is named by its commit or its files, and not by a label.",
    ),
    Row(
        ("MODEL_EXPRESS_NO_SHARED_STORAGE", "MX_LOAD_STRATEGY_CHAIN", "MX_GENERATOR_SOURCE_ORDER"),
        "Not needed: files and weights always come from the nearest peers, and then from storage.",
    ),
    Row(
        ("MODEL_EXPRESS_CACHE_DIRECTORY",),
        "The cache is the folder `weightwire` inside it.",
        setting="cache_dir",
        convert=formats.cache_dir,
    ),
    Row(("MX_NIXL_BACKEND",), setting="nixl_backend"),
    Row(
        ("MX_RDMA_NIC_PIN",),
        "Each GPU gets the nearest of a list, whatever its order. `auto` is the default.",
        target="the RDMA ports to use, as `UCX_NET_DEVICES`",
        convert=formats.nics,
        gives_way_to="UCX_NET_DEVICES",
    ),
    Row(
        ("MX_TRANSFER_TIMEOUT", "MX_RESHARD_HANDSHAKE_TIMEOUT_S"),
        "It bounds a wait without progress, and not the whole transfer.",
        setting="timeout",
    ),
    Row(("MX_RESHARD_HANDSHAKE_ATTEMPT_S",), setting="dial_timeout"),
    Row(("MX_RESHARD_HANDSHAKE_BACKOFF_S",), setting="dial_backoff"),
)

_SELECTION = (
    Row(
        ("MX_P2P_SOURCE_SELECTOR",),
        "With none, or an unknown name, it is `balanced` and not `random`.",
        setting="selector",
    ),
    Row(("MX_P2P_TOPOLOGY",), setting="topology"),
    Row(("MX_P2P_TOPOLOGY_LEVELS",), setting="topology_levels"),
    Row(("MX_P2P_RUNTIME_METRICS_URL",), setting="load_metrics_url"),
)

_ARTIFACTS = (
    Row(
        ("MX_ARTIFACT_TRANSFER",),
        "Caches are not exchanged with stock peers.",
        setting="compile_caches",
    ),
    Row(
        ("MX_ARTIFACT_READY_URL", "MX_ARTIFACT_COMPILE_CONFIG_DIGEST"),
        "Not needed: the plug-in sees for itself when the engine is ready, and keys its caches.",
    ),
)

_RL = (
    Row(
        ("MX_TRAINER_STAGING_MODE",),
        "`publish` serves in place, or with `copy=True` from a snapshot on `staging_device`. "
        "`WRITE_TO_STORAGE` is not supported yet.",
        lacks=_unless("in_place"),
        way_out="pass copy=True to `publish` if the trainer goes on while readers read",
    ),
    Row(
        ("MX_WEIGHT_PAYLOAD_FORMAT", "MX_REFIT_CHECKPOINT_DIR"),
        "Use `publish(delta=True)` and the `archive` setting, which have a format of their own.",
        lacks=_unless("full_tensor"),
        way_out="keep the stock client where you need them",
    ),
    Row(
        ("MX_REFIT_DESIRED_VERSION_UID",),
        "Not supported: rather than run other weights, an engine refuses to start unless it is "
        "given a `model` and `version` of ours.",
        lacks=_unless(),
        way_out='unset it, or give "model" and "version" in --model-loader-extra-config',
    ),
)

_SERVER = (
    Row(
        ("MODEL_EXPRESS_SERVER_HOST",),
        "The default is `127.0.0.1`, and beyond loopback it needs `token` or `insecure`.",
        target="the host of `serve --listen`",
        convert=parse_host,
    ),
    Row(
        ("MODEL_EXPRESS_SERVER_PORT",), target="the port of `serve --listen`", convert=formats.port
    ),
    Row(("MX_HEARTBEAT_TIMEOUT_SECS",), setting="stale_after"),
    Row(("MX_GC_TIMEOUT_SECS",), setting="forget_after"),
    Row(
        ("MX_REAPER_SCAN_INTERVAL_SECS",),
        "Not needed: `stale_after` and `forget_after` alone say when a source goes.",
    ),
    Row(
        ("MODEL_EXPRESS_CACHE_EVICTION_ENABLED",),
        "Eviction cannot be turned off, and `serve` warns of that. It happens only for want of "
        "room, and never by age.",
        lacks=_only(*formats.OFF),
        way_out="set `cache_bytes` (WEIGHTWIRE_CACHE_BYTES) to more than all your models take",
    ),
    Row(("MX_METADATA_NAMESPACE",), target="the namespace of the `kubernetes` store"),
    Row(("MX_REDIS_HOST",), target="the host of the `redis` store", convert=parse_host),
    Row(("MX_REDIS_PORT",), target="the port of the `redis` store", convert=formats.port),
    Row(
        (
            "MODEL_EXPRESS_SECURITY_MODE",
            "MODEL_EXPRESS_SECURITY_TOKEN_AUDIENCES",
            "MODEL_EXPRESS_SECURITY_ALLOWED_SERVICE_ACCOUNTS",
        ),
        "With `enforce`, those accounts may publish every model. `serve` also needs a `token` of "
        "its own.",
        target="one rule of `access`",
        gives_way_to="WEIGHTWIRE_ACCESS",
    ),
    Row(
        ("MODEL_EXPRESS_SECURITY_CACHE_TTL_SECS",),
        target="`review_seconds` of `access`",
        convert=formats.seconds,
        gives_way_to="WEIGHTWIRE_ACCESS",
    ),
    Row(
        ("MODEL_EXPRESS_SERVER_METRICS_PORT",),
        "The metrics have other names, and need a token.",
        target="the port of `serve --http`",
        convert=formats.port,
        gives_way_to="WEIGHTWIRE_HTTP",
    ),
    Row(
        ("MX_METRICS_PORT",),
        "Several ranks on a host need a range in `metrics_port`.",
        setting="metrics_port",
    ),
    Row(("MX_METRICS_ENABLED",), "Not needed: metrics are served wherever there is a port."),
    Row(
        ("MX_METRICS_PUSHGATEWAY",),
        "Not supported: metrics are only scraped.",
        lacks=_unless(),
        way_out="set `metrics_port` (WEIGHTWIRE_METRICS_PORT), and scrape that",
    ),
    Row(("MODEL_EXPRESS_LOG_FORMAT",), setting="log_format", convert=formats.log_format),
)

ROWS = (*_CONNECTION, *_LOADING, *_SELECTION, *_ARTIFACTS, *_RL, *_SERVER)
ROW_OF = {name: row for row in ROWS for name in row.names}
ALL_OTHERS = "Not read: ModelExpress's tuning, switches and diagnostics act only on its own code."
