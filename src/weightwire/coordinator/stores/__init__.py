"""Where the coordinator keeps its records. `base` has the contract."""

import re
from importlib.util import find_spec

from weightwire.coordinator.stores import redis_url
from weightwire.coordinator.stores.base import Store
from weightwire.coordinator.stores.kubernetes import KubernetesBackend
from weightwire.coordinator.stores.memory import MemoryStore
from weightwire.coordinator.stores.mirrored.store import MirroredStore
from weightwire.coordinator.stores.sqlite import SqliteStore
from weightwire.errors import InvalidInput


def open_store(url: str) -> Store:
    # Only the scheme is ever shown, because the rest of a URL may hold a password.
    found = re.fullmatch("([A-Za-z0-9+.-]+)://(.*)", url, re.DOTALL)
    scheme, rest = found.groups() if found else ("", "")
    if scheme in ("memory", "sqlite") and not rest:
        return MemoryStore()
    if scheme == "sqlite":
        return SqliteStore(rest)
    if scheme == "kubernetes":
        return MirroredStore(KubernetesBackend(rest.removesuffix("/")))
    if scheme in redis_url.SCHEMES:
        parsed = redis_url.parse_url(url)
        if find_spec("redis") is None:
            raise InvalidInput("This store needs its client: `pip install 'weightwire[redis]'`")
        from weightwire.coordinator.stores.redis import RedisBackend

        return MirroredStore(RedisBackend(parsed))
    problem = f"{scheme + '://'!r} is not supported" if scheme else "is not a URL"
    raise InvalidInput(
        f"The store {problem}: use memory:// alone, sqlite://PATH for a file, redis://HOST, "
        "rediss://HOST or kubernetes://NAMESPACE"
    )
