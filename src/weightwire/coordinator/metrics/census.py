"""The directory in a few figures for each model, with a bounded number of labels."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import xxhash

from weightwire.coordinator.access.callers import Caller
from weightwire.protocol.coordinator_pb2 import Version
from weightwire.telemetry import printable

MAX_MODELS = 100
MAX_LABEL_LENGTH = 200
THE_REST = "(other)"


@dataclass
class Figures:
    holders: int = 0
    readers: int = 0
    versions: int = 0
    incomplete: int = 0
    incomplete_seconds: float = 0.0
    loads: list[float] = field(default_factory=list)

    def include(self, other: "Figures") -> None:
        self.holders += other.holders
        self.readers += other.readers
        self.versions += other.versions
        self.incomplete += other.incomplete
        self.incomplete_seconds = max(self.incomplete_seconds, other.incomplete_seconds)
        self.loads += other.loads


def by_model(versions: Iterable[Version]) -> dict[str, Figures]:
    models: dict[str, Figures] = defaultdict(Figures)
    complete, now = set(), time.time()
    for version in versions:
        name, holders = version.record.name, version.holders
        figures = models[name.model]
        figures.holders += len(holders)
        figures.readers += len(version.readers)
        figures.loads += [h.load for h in holders if h.HasField("load") and 0 <= h.load <= 1]
        if version.missing_ranks:
            figures.incomplete += 1
            waits = (now - holder.rank.since / 1e9 for holder in holders)
            figures.incomplete_seconds = max((figures.incomplete_seconds, *waits))
        elif (name.model, name.version) not in complete:  # Once for all its variants.
            complete.add((name.model, name.version))
            figures.versions += 1
    return models


def by_label(models: Mapping[str, Figures], caller: Caller) -> dict[str, Figures]:
    """The choice depends on the directory alone, so that replicas make the same one."""
    readable = sorted(filter(caller.may_read, models), key=lambda m: (-models[m].holders, m))
    labelled: dict[str, Figures] = defaultdict(Figures)
    for place, model in enumerate(readable):
        labelled[label_of(model) if place < MAX_MODELS else THE_REST].include(models[model])
    return labelled


def label_of(model: str) -> str:
    """Prometheus's format lets a terminal's escapes through, and a name may be a long path."""
    label = printable(model.replace("\\", "\\\\"))
    if len(label) <= MAX_LABEL_LENGTH:
        return label
    end = f"...{xxhash.xxh32_hexdigest(model.encode())}"
    return label[: MAX_LABEL_LENGTH - len(end)] + end
