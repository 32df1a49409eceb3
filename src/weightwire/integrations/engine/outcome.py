"""Where a rank's bytes came from, for its log and its status."""

from dataclasses import dataclass, field
from typing import Any

from weightwire.errors import first_few
from weightwire.telemetry import format_bytes, printable
from weightwire.transfer.results import Report


@dataclass
class Outcome:
    passed_over: list[str] = field(default_factory=list)
    form: str = "the checkpoint's tensors"
    reports: list[Report] = field(default_factory=list)
    streamed_bytes: int = 0
    seconds: float = 0.0
    _streamed: str = ""

    def add(self, report: Report, form: str) -> None:
        self.reports.append(report)
        self.form = form

    def add_streamed(self, count: int, nbytes: int, why: str) -> None:
        self.streamed_bytes = nbytes
        because = f", which could not be traced ({why})" if why else ""
        self._streamed = f"{count:,} whole tensors ({format_bytes(nbytes)}) for the loader{because}"

    def as_json(self) -> dict[str, Any]:
        sources = [source for report in self.reports for source in report.sources]
        return {
            "form": self.form,
            "seconds": self.seconds,
            "nbytes": sum(report.nbytes for report in self.reports) + self.streamed_bytes,
            "wire_bytes": sum(report.wire_bytes for report in self.reports) + self.streamed_bytes,
            "streamed_bytes": self.streamed_bytes,
            "sources": [vars(source) for source in sources],
            "passed_over": self._reasons(),
        }

    def __str__(self) -> str:
        facts, text = self.as_json(), self.form
        if nbytes := facts["nbytes"]:
            text += f", {format_bytes(nbytes)}"
        text += f" in {self.seconds:.2f} s"
        if sources := [str(source) for report in self.reports for source in report.sources]:
            rate = (facts["wire_bytes"] - self.streamed_bytes) / sum(
                r.seconds for r in self.reports
            )
            text += f", read at {format_bytes(rate)}/s from {first_few(sources)}"
        also = [f"streamed {self._streamed}"] if self.streamed_bytes else []
        return printable("; ".join([text, *also, *self._reasons()]))

    def _reasons(self) -> list[str]:
        reasons = [*self.passed_over, *(why for each in self.reports for why in each.fallbacks)]
        transports = {source.transport for report in self.reports for source in report.sources}
        if transports == {"storage"} and not any(report.fallbacks for report in self.reports):
            reasons.append("no peer has the checkpoint")
        return list(dict.fromkeys(reasons))
