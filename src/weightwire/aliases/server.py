"""What the variables say to `weightwire serve`."""

import logging
from typing import NamedTuple

from weightwire.addresses import Address
from weightwire.aliases import formats
from weightwire.aliases.reading import given, shown, value_of
from weightwire.aliases.table import ROW_OF
from weightwire.errors import InvalidInput

log = logging.getLogger(__name__)

_SECURITY = "MODEL_EXPRESS_SECURITY_"
_EVICTION = "MODEL_EXPRESS_CACHE_EVICTION_ENABLED"


def listen_address(default: Address) -> Address:
    host, port = value_of("MODEL_EXPRESS_SERVER_HOST"), value_of("MODEL_EXPRESS_SERVER_PORT")
    return Address(host or default.host, default.port if port is None else port)


def http_address(listen: str) -> str | None:
    port = value_of("MODEL_EXPRESS_SERVER_METRICS_PORT")
    return None if port is None else f"{listen.rpartition(':')[0]}:{port}"


def store_url() -> str | None:
    if given("WEIGHTWIRE_STORE"):
        return None
    if (backend := value_of("MX_METADATA_BACKEND")) == "redis":
        host = _needed("MX_REDIS_HOST", backend)
        return f"redis://{Address(host, value_of('MX_REDIS_PORT') or 6379)}"
    if backend == "kubernetes":
        return f"kubernetes://{_needed('MX_METADATA_NAMESPACE', backend)}"
    return None


def _needed(name: str, backend: str) -> str:
    if not (value := value_of(name)):
        raise InvalidInput(f"MX_METADATA_BACKEND={backend} needs {name}: set it, or give --store")
    return str(value)


class Enforced(NamedTuple):
    audiences: tuple[str, ...]
    accounts: tuple[str, ...]
    cache_seconds: float


def enforced_accounts() -> Enforced | None:
    """An invalid mode is an error and no warning, for the default would let everybody in."""
    if (mode := given(_SECURITY + "MODE").lower()) in ("", "off"):
        return None
    audiences = formats.items(given(_SECURITY + "TOKEN_AUDIENCES"))
    accounts = formats.items(given(_SECURITY + "ALLOWED_SERVICE_ACCOUNTS"))
    if mode != "enforce" or not (audiences and accounts):
        raise InvalidInput(
            f"{_SECURITY}MODE={shown(mode)} is invalid here: set it to off, or to enforce with "
            f"{_SECURITY}TOKEN_AUDIENCES and {_SECURITY}ALLOWED_SERVICE_ACCOUNTS"
        )
    seconds = value_of(_SECURITY + "CACHE_TTL_SECS")
    return Enforced(audiences, accounts, 60.0 if seconds is None else seconds)


def check_promises(*, has_cache_limit: bool) -> None:
    """Whoever set this counts on something that does not happen here, so they must hear of it."""
    if not has_cache_limit and (said := _if_lacking(name := _EVICTION)):
        why = "is not supported, so models are evicted once they fill half of the disk"
        log.warning("%s %s: %s.", said, why, ROW_OF[name].way_out)


def _if_lacking(name: str) -> str:
    text = given(name)
    return f"{name}={shown(text)}" if text and ROW_OF[name].lacks(text) else ""
