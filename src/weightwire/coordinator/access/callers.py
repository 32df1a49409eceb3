"""A caller's rights. Whoever may publish a model may also read it."""

from collections.abc import Iterable
from typing import NamedTuple

from grpc import StatusCode

from weightwire.protocol.names import matches_any
from weightwire.protocol.routes import Status


class Caller(NamedTuple):
    name: str
    """Empty for one who has the coordinator's own token, or needs none."""
    reads: tuple[str, ...]
    publishes: tuple[str, ...]

    @classmethod
    def with_rights_of(cls, name: str, others: Iterable["Caller"]) -> "Caller":
        others = list(others)
        reads = tuple(pattern for other in others for pattern in other.reads)
        return cls(name, reads, tuple(pattern for other in others for pattern in other.publishes))

    def may_read(self, model: str) -> bool:
        return matches_any(model, self.reads) or self.may_publish(model)

    def may_publish(self, model: str) -> bool:
        return matches_any(model, self.publishes)

    def require_read(self, model: str) -> None:
        if not self.may_read(model):
            raise self._denial("read", model)

    def require_publish(self, model: str) -> None:
        if not self.may_publish(model):
            raise self._denial("publish", model)

    def _denial(self, right: str, model: str) -> Status:
        return Status(
            StatusCode.PERMISSION_DENIED,
            f"{self.name} may not {right} {model[:200]!r}: add that model to `{right}` in its rule",
        )


ALMIGHTY = Caller("", ("*",), ("*",))
