"""Counters and histograms that cost a microsecond, and their way into Prometheus's text format.

prometheus_client's own would not do. Under `PROMETHEUS_MULTIPROC_DIR` they write themselves into
the engine's files, whatever their registry. It also chooses that mode once, as it is imported,
which may be before the engine has set the variable. So it is imported only by a scrape.
"""

import threading
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, product
from typing import TYPE_CHECKING

import weightwire

if TYPE_CHECKING:
    from prometheus_client import Metric

Labels = tuple[str, ...]


class Counts:
    """A counter. The given values of its labels start at 0, so that their first rise is seen."""

    def __init__(self, name: str, meaning: str, **labels: Sequence[str]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[Labels, float] = dict.fromkeys(product(*self._labels.values()), 0)

    def add(self, *labels: str, amount: float = 1) -> None:
        with self._lock:
            self._values[labels] = self._values.get(labels, 0) + amount

    def values(self) -> dict[Labels, float]:
        with self._lock:
            return self._values.copy()

    def family(self) -> "Metric":
        return family("counter", self._name, self._meaning, tuple(self._labels), self.values())


class Timings:
    """A histogram of seconds, with one label."""

    def __init__(
        self, name: str, meaning: str, bounds: Sequence[float], label: str, values: Iterable[str]
    ) -> None:
        self._name, self._meaning, self._bounds = name, meaning, bounds
        self._label, self._known = label, tuple(values)
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._rows = {value: self._empty_row() for value in self._known}

    def observe(self, value: str, seconds: float) -> None:
        bucket = bisect_left(self._bounds, seconds)
        row = self._rows.get(value) or self._rows.setdefault(value, self._empty_row())
        with self._lock:
            row[bucket] += 1
            row[-1] += seconds

    def family(self) -> "Metric":
        from prometheus_client.core import HistogramMetricFamily

        with self._lock:
            rows = {value: row.copy() for value, row in self._rows.copy().items()}
        metric = HistogramMetricFamily(self._name, self._meaning, labels=[self._label])
        bounds = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        for value, (*counts, seconds) in rows.items():
            metric.add_metric([value], list(zip(bounds, accumulate(counts), strict=True)), seconds)
        return metric

    def _empty_row(self) -> list[float]:
        """A count for each bound, one for what is beyond them all, and the sum."""
        return [0.0] * (len(self._bounds) + 2)


def family(
    kind: str, name: str, meaning: str, labels: Labels, values: Mapping[Labels, float]
) -> "Metric":
    from prometheus_client import Metric

    metric = Metric(name.removesuffix("_total"), meaning, kind)
    for key, value in values.items():
        metric.add_sample(name, dict(zip(labels, key, strict=True)), value)
    return metric


def gauge(name: str, meaning: str, value: float | None) -> "Metric":
    """With no sample while the value is unknown."""
    return family("gauge", name, meaning, (), {} if value is None else {(): value})


def exposition(role: str, families: Iterable["Metric"]) -> bytes:
    """A whole page, with the version of weightwire and the process's CPU and memory."""
    from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

    build = family(
        "gauge",
        "weightwire_build_info",
        "The release of weightwire, and whether this is a coordinator or a client.",
        ("release", "role"),
        {(weightwire.__version__, role): 1},
    )

    class Page(CollectorRegistry):
        def collect(self) -> list["Metric"]:
            return [*families, build, *ProcessCollector(registry=None).collect()]

    return generate_latest(Page())
