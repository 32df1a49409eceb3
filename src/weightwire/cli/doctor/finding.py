"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warn", "fail", "skip"]
"""`fail` stops transfers, `warn` slows them or may surprise, and `skip` does not apply here."""


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    fix: str = ""

    def __post_init__(self) -> None:
        assert self.fix or self.status in ("ok", "skip"), f"{self.check} must say what to do"
