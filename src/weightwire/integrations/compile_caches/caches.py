"""`CompileCaches`: install before anything compiles, and publish after warm-up."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightwire.client import Client


class CompileCaches:
    def __init__(self, client: "Client", model: str, key: Mapping[str, str] | None = None) -> None:
        self._client, self._model, self._key = client, model, dict(key or {})

    def install(self) -> None:
        """Add what peers have compiled to this host's folders."""

    def publish(self) -> None:
        """Offer what is in them now, and log the hits and misses."""

    def report(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        """Stop serving."""
