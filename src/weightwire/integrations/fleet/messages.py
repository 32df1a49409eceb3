"""What `update` and `status` say to an engine's ranks, and how their answers are summed up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightwire.errors import WeightwireError
from weightwire.telemetry import printable

PROTOCOL = 1
Answer = Mapping[str, Any]


@dataclass(frozen=True)
class EngineReport:
    url: str
    state: str
    """"serving", "paused", "asleep", "torn" (paused with half an update) or "unreachable"."""
    model: str | None = None
    version: str | None = None
    """What all its ranks run. `None` if they run no whole version that weightwire has loaded."""
    error: str | None = None
    paused_seconds: float = 0.0
    ranks: Sequence[Answer] = field(default=(), repr=False)

    def __str__(self) -> str:
        runs = f" at version {self.version!r} of {self.model!r}" if self.version else ""
        return printable(f"{self.url} is {self.state}{runs}" + f": {self.error}" * bool(self.error))


def report_of(url: str, ranks: Sequence[Answer], *, is_paused: bool, **more: Any) -> EngineReport:
    names = {(rank["model"], rank["version"]) for rank in ranks}
    problem = next((rank["problem"] for rank in ranks if rank["problem"]), None)
    if any(rank["torn"] for rank in ranks) or len(names) > 1:
        state = "torn"
    elif any(rank["asleep"] for rank in ranks):
        state = "asleep"
    else:
        state = "paused" if is_paused else "serving"
    model, version = names.pop() if len(names) == 1 and not problem else (None, None)
    more.setdefault("error", problem)
    return EngineReport(url, state, model, version, ranks=tuple(ranks), **more)


class UpdateFailed(WeightwireError):
    """Some engine does not run the version. `reports` has one for each, in the order given."""

    def __init__(self, message: str, reports: Sequence[EngineReport] = ()) -> None:
        super().__init__(message)
        self.reports = list(reports)
