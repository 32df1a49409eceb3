"""The document that the page draws. All viewers share one look at the directory.

Nobody looks while nobody watches, and a look is followed by a rest nine times as long, so the page
takes about a tenth of a core at most, whatever the size of the fleet.
"""

import json
import math
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache

import xxhash

from weightwire.coordinator import listings
from weightwire.coordinator.access.callers import Caller
from weightwire.coordinator.directory import Directory
from weightwire.coordinator.stores.base import StoreError
from weightwire.coordinator.web.rates import Rates
from weightwire.protocol import coordinator_pb2 as pb
from weightwire.protocol.names import show_ranks, storage_content
from weightwire.telemetry import printable
from weightwire.transport.http import Response

_MIN_REST_SECONDS = 0.5
_REST_PER_LOOK = 9
_PATIENCE_SECONDS = 5.0
_MAX_SHOWN = 240  # Characters of a name.
_WITHIN_RACK = ("host", "numa")

_Fields = dict[str, object]


class State:
    def __init__(self, directory: Directory, levels: Sequence[str]) -> None:
        self._directory, self._levels, self._rates = directory, tuple(levels), Rates()
        self._lock = threading.Lock()
        self._due, self._rest, self._taken = -math.inf, 0.0, 0.0
        self._failure: str | None = None
        self._models: dict[str, str] = {}  # As JSON.
        self._answers: dict[tuple[str, ...], Response] = {}

    def seen_by(self, caller: Caller) -> Response:
        """Raises `StoreError`."""
        if not self._lock.acquire(timeout=_PATIENCE_SECONDS):
            raise StoreError(f"it has not answered for {_PATIENCE_SECONDS:g} s")
        try:
            if time.monotonic() >= self._due:
                self._refresh()
            if self._failure is not None:
                raise StoreError(self._failure)
            if (rights := (*caller.reads, *caller.publishes)) not in self._answers:
                self._answers[rights] = self._answer(caller)
            return self._answers[rights]
        finally:
            self._lock.release()

    def _refresh(self) -> None:
        began, self._answers = time.thread_time(), {}
        try:
            versions = self._directory.list(pb.ListRequest()).versions
        except StoreError as error:
            self._failure = str(error)
        else:
            self._failure, self._taken = None, time.time()
            self._models = self._describe(versions)
        self._rest = max(_REST_PER_LOOK * (time.thread_time() - began), _MIN_REST_SECONDS)
        self._due = time.monotonic() + self._rest

    def _answer(self, caller: Caller) -> Response:
        models = ",".join(text for model, text in self._models.items() if caller.may_read(model))
        text = f'{{"now":{self._taken:.3f},"rest":{self._rest:.1f},"models":[{models}]}}'
        return Response(text.encode(), "application/json")

    def _describe(self, versions: Sequence[pb.Version]) -> dict[str, str]:
        progress: dict[Hashable, int] = {
            (version.record.name.model, reader.id): reader.reading.verified_bytes
            for version in versions
            for reader in version.readers
        }
        rates, models = self._rates.look(time.monotonic(), progress), defaultdict(list)
        for version in versions:
            models[version.record.name.model].append(self._version(version, rates))
        return {
            model: json.dumps(
                {"id": _id_of(model), "name": _shown(model), "versions": models[model]},
                separators=(",", ":"),
            )
            for model in sorted(models)
        }

    def _version(self, version: pb.Version, rates: Mapping[Hashable, float | None]) -> _Fields:
        record, members = version.record, listings.members_of(version)
        name, missing = record.name, version.missing_ranks
        began = min((holder.rank.since for holder in version.holders), default=0) if missing else 0
        return {
            "id": _id_of(name.model, name.version, name.variant, record.run if missing else ""),
            "name": _shown(name.version),
            "variant": _shown(name.variant),
            "nbytes": record.nbytes,
            "since": (record.stamp or began) // 10**9,
            "checked": not record.unchecked,
            "stored": record.content == storage_content(name.version),
            "run": _shown(record.run),
            "ranks": len(record.shares) or (len(missing) + len(version.holders) if missing else 0),
            "missing": show_ranks(missing) if missing else "",
            "holders": [self._member(holder) for holder in version.holders],
            "readers": [
                self._member(reader)
                | {
                    "done": reader.reading.verified_bytes,
                    "rate": (rate := rates.get((name.model, reader.id))) and math.ceil(rate),
                    "sources": sources,
                }
                for reader, sources in listings.transfers_among(members)
            ],
        }

    def _member(self, member: pb.Holder) -> _Fields:
        place, load = member.place, listings.load_of(member)
        rack, shown = _rack_and_place(tuple((level, place[level]) for level in place), self._levels)
        return {
            "name": _shown(member.name),
            "address": _shown(member.address),
            "transports": _shown(", ".join(member.transports)),
            "rack": rack,
            "place": shown,
            "load": load and round(load, 2),
            "rank": listings.rank_of(member),
            "nbytes": member.nbytes,
        }


@lru_cache(maxsize=8192)
def _rack_and_place(pairs: tuple[tuple[str, str], ...], levels: tuple[str, ...]) -> tuple[str, str]:
    """A rack is named by all the levels above a host, since two zones may each have an `r1`."""
    place = dict(pairs)
    above = [level for level in listings.levels_of(place, levels) if level not in _WITHIN_RACK]
    rack = " / ".join(place[level] for level in above)
    return _shown(rack), _shown(listings.show_place(place, levels))


def _shown(text: str) -> str:
    """Both ends of a long name, for paths differ in their last part."""
    if len(text) > _MAX_SHOWN:
        text = f"{text[: _MAX_SHOWN // 2]}…{text[-_MAX_SHOWN // 2 :]}"
    return text if text.isprintable() else printable(text)


def _id_of(*names: str) -> str:
    return xxhash.xxh3_64_hexdigest(repr(names).encode())
