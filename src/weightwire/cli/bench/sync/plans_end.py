"""The reader of `plans`. It makes the calls that a pull makes, on manifests alone.

Every rank has some rows of each split tensor, and its share of the whole ones. The reader wants
half the columns of each split tensor and every whole one, so it needs something of every shard.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from weightwire.errors import TransferFailed
from weightwire.layout.catalog import needs_of
from weightwire.layout.columns import ints
from weightwire.layout.dtypes import CODE_OF
from weightwire.layout.ledger import Ledger
from weightwire.layout.manifest import Manifest
from weightwire.layout.plan import Plan
from weightwire.layout.survey import shared_among, survey_of

_SPLIT_SHAPE = (4096, 4096)
_WHOLE_SHAPE = (168, 128)
_CACHED_PLANS = 5

_Stages = dict[str, float]


class Planner:
    def measure(self, ranks: int, split: int, whole: int) -> dict[str, Any]:
        rows, columns = _SPLIT_SHAPE[0] // ranks, _SPLIT_SHAPE[1] // 2
        wanted = _manifest(split, (0, columns), (_SPLIT_SHAPE[0], columns), range(whole))
        encoded = [
            _manifest(
                split, (rank * rows, 0), (rows, _SPLIT_SHAPE[1]), range(rank, whole, ranks)
            ).encoded
            for rank in range(ranks)
        ]

        first: _Stages = {}
        with _timing(first, "decode"):
            sources = list(map(Manifest.decode, encoded))
        _require_exact(_plan(wanted, sources, first), wanted, sources)
        later: list[_Stages] = [{} for _ in range(_CACHED_PLANS)]
        cached_plans = [_plan(wanted, sources, stages) for stages in later]
        _require_exact(cached_plans[-1], wanted, sources)
        return {
            "first_seconds": sum(first.values()),
            "first_stages": first,
            "cached_seconds": median(sum(stages.values()) for stages in later),
        }


def _plan(wanted: Manifest, sources: Sequence[Manifest], stages: _Stages) -> Plan:
    with _timing(stages, "survey"):
        catalog = survey_of(tuple(enumerate(sources)))
    with _timing(stages, "needs"):
        needs = needs_of(wanted, catalog, False, False)
    with _timing(stages, "draft"):
        ledger = Ledger(needs)
        if (plan := ledger.draft(sources)) is None:
            raise TransferFailed("The benchmark's plan has a gap: please report this")
        ledger.adopt(plan)
    with _timing(stages, "replicas"):
        shared = shared_among(catalog, tuple(sorted(sources, key=lambda held: held.digest)))
        if np.isin(shared.row, needs.box_tensors).any():
            raise TransferFailed("The benchmark's ranks seem to overlap: please report this")
    with _timing(stages, "supply"):
        for held in sources:
            plan.supply(held)
    return plan


@contextmanager
def _timing(stages: _Stages, stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    stages[stage] = time.perf_counter() - began


def _manifest(split: int, offset: Sequence[int], shape: Sequence[int], whole: range) -> Manifest:
    """The same box of each split tensor, and then some whole ones."""
    names = [f"model.layers.{n}.self_attn.o_proj.weight" for n in range(split)]
    names += [f"model.layers.{n // 768}.mlp.experts.{n % 768}.weight" for n in whole]
    sizes = [_SPLIT_SHAPE] * split + [_WHOLE_SHAPE] * len(whole)
    tensors = Manifest.of_whole(names, [CODE_OF["bfloat16"]] * len(names), sizes)
    offsets, shapes = tensors.offset.copy(), tensors.shape.copy()
    offsets[:split], shapes[:split] = offset, shape
    return replace(tensors, offset=offsets, shape=shapes)


def _require_exact(plan: Plan, wanted: Manifest, sources: Sequence[Manifest]) -> None:
    """Each source must supply just the boxes where its shards meet the wanted ones."""
    for held in sources:
        rows = ints([wanted.row_of[name] for name in held.names])
        low = np.maximum(held.offset, wanted.offset[rows])
        high = np.minimum(held.offset + held.shape, wanted.offset[rows] + wanted.shape[rows])
        planned = plan.boxes_of(plan.supply(held).parcels)
        planned = planned.take(np.argsort(planned.row))
        if not all(map(np.array_equal, planned, (rows, low, high))):
            raise TransferFailed("The benchmark's plan reads wrong bytes: please report this")
