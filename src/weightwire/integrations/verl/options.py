"""What `engine_kwargs.weightwire` may hold: a few options, and any of weightwire's settings."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from weightwire.addresses import Address, is_wildcard
from weightwire.errors import InvalidInput
from weightwire.protocol.names import check_text
from weightwire.settings import Settings, parse_device

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Options(NamedTuple):
    model: str
    spread: bool
    delta: bool
    device: str | None
    dtype: dict[str, torch.dtype | None]
    server: str | None  # None if the job runs its own.
    host: str
    settings: dict[str, Any]

    @classmethod
    def checked(cls, engine_kwargs: Mapping[str, Any]) -> "Options":
        """Refuses what is wrong when the job starts, and not at its first update."""
        settings = {name: value for name, value in engine_kwargs.items() if value is not None}
        model = check_text("model", settings.pop("model", "verl"))
        spread = _flag("spread", settings.pop("spread", True))
        delta = _flag("delta", settings.pop("delta", False))
        device, dtype = _device(settings.pop("device", None)), _casts(settings.pop("dtype", None))
        gathered = Settings.gather(settings)
        if gathered.peers:
            raise InvalidInput(
                "The checkpoint engine needs a coordinator, or runs its own: unset `peers` "
                "(WEIGHTWIRE_PEERS)"
            )
        # The very default, and not an equal address, shows that nothing names one.
        is_named = gathered.server is not Settings.server or os.environ.get("WEIGHTWIRE_SERVER")
        server = str(gathered.server) if is_named else None
        return cls(model, spread, delta, device, dtype, server, gathered.host, settings)

    def listen(self) -> str:
        """Where the job's own coordinator listens: an address that Ray's other nodes reach."""
        if self.host and not is_wildcard(self.host):
            return str(Address(self.host, 0))
        import ray  # type: ignore[import-not-found, unused-ignore]

        ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
        return str(Address(ip.strip("[]"), 0))


def _flag(option: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise _invalid(option, given, "expected true or false")
    return given


def _device(given: object) -> str | None:
    try:
        return None if given is None else parse_device(given)
    except ValueError as error:
        raise _invalid("device", given, str(error)) from None


def _casts(given: object) -> dict[str, torch.dtype | None]:
    """As `publish` takes them. A configuration file can only give dtypes by name."""
    casts: dict[str, torch.dtype | None] = {}
    for glob, name in given.items() if isinstance(given, Mapping) else [("*", given)]:
        if not isinstance(glob, str) or name not in (None, *_DTYPES):
            expected = f"expected {', '.join(_DTYPES)}, or a mapping from globs to those or null"
            raise _invalid("dtype", given, expected)
        casts[glob] = None if name is None else _DTYPES[name]
    return casts


def _invalid(option: str, given: object, why: str) -> InvalidInput:
    return InvalidInput(f"engine_kwargs.weightwire.{option}={given!r} is invalid: {why}")
