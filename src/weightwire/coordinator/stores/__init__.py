"""Where the coordinator keeps its records. `base` has the contract."""

from weightwire.coordinator.stores.base import Store
from weightwire.coordinator.stores.sqlite import SqliteStore
from weightwire.errors import InvalidInput


def open_store(url: str) -> Store:
    scheme, separator, rest = url.partition("://")
    if separator and scheme == "sqlite":
        return SqliteStore(rest)
    # Only the scheme is shown, because the rest of a URL may hold a password.
    raise InvalidInput(
        f"The store {scheme + separator!r} is not supported: use sqlite:// for memory, "
        "or sqlite://PATH for a file, as in sqlite:///var/lib/weightwire.db"
    )
