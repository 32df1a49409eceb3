"""What the variables say to `weightwire serve`."""

import logging

from weightwire.addresses import Address
from weightwire.aliases.reading import given, shown, value_of
from weightwire.aliases.table import ROW_OF
from weightwire.errors import InvalidInput

log = logging.getLogger(__name__)

_EVICTION = "MODEL_EXPRESS_CACHE_EVICTION_ENABLED"


def listen_address(default: Address) -> Address:
    host, port = value_of("MODEL_EXPRESS_SERVER_HOST"), value_of("MODEL_EXPRESS_SERVER_PORT")
    return Address(host or default.host, default.port if port is None else port)


def check_promises(*, has_token: bool, is_in_memory: bool, has_cache_limit: bool) -> None:
    """Whoever set these counts on something that does not happen here, so they must hear of it."""
    if said := _if_lacking(name := "MODEL_EXPRESS_SECURITY_MODE"):
        if not has_token:
            raise InvalidInput(
                f"{said} asks that callers be checked, but there is no token, and TokenReview is "
                f"not supported yet: {ROW_OF[name].way_out}"
            )
        log.warning("%s admits whoever has the token: service accounts are not checked.", said)
    if is_in_memory and (said := _if_lacking(name := "MX_METADATA_BACKEND")):
        why = "is not supported yet, so records are in memory, where a restart loses them"
        log.warning("%s %s: %s.", said, why, ROW_OF[name].way_out)
    if not has_cache_limit and (said := _if_lacking(name := _EVICTION)):
        why = "is not supported, so models are evicted once they fill half of the disk"
        log.warning("%s %s: %s.", said, why, ROW_OF[name].way_out)


def _if_lacking(name: str) -> str:
    text = given(name)
    return f"{name}={shown(text)}" if text and ROW_OF[name].lacks(text) else ""
