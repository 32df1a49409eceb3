"""Get model weights into the processes that need them, checked, at the speed of the wire.

The names in `__all__` are public. Every module below this one is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from weightwire.errors import (
    Conflict,
    InvalidInput,
    LayoutMismatch,
    NotFound,
    TransferFailed,
    Unauthorized,
    Unavailable,
    WeightwireError,
)

if TYPE_CHECKING:
    from weightwire.client import Client, connect, serve
    from weightwire.coordinator.server import Coordinator
    from weightwire.memory.shard import Shard
    from weightwire.transfer.holding import Holding
    from weightwire.transfer.results import Report, VersionInfo

__version__ = "0.1.0"
__all__ = [
    "Client",
    "Conflict",
    "Coordinator",
    "Holding",
    "InvalidInput",
    "LayoutMismatch",
    "NotFound",
    "Report",
    "Shard",
    "TransferFailed",
    "Unauthorized",
    "Unavailable",
    "VersionInfo",
    "WeightwireError",
    "connect",
    "serve",
]

# Imported on first use, so that `weightwire --help` waits for neither gRPC nor numpy.
_MODULE_OF = {
    "Client": "client",
    "connect": "client",
    "serve": "client",
    "Coordinator": "coordinator.server",
    "Shard": "memory.shard",
    "Holding": "transfer.holding",
    "Report": "transfer.results",
    "VersionInfo": "transfer.results",
}

if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'weightwire' has no attribute {name!r}")
        return getattr(importlib.import_module(f"weightwire.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
