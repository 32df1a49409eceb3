"""Whether a version fills a model. The engines themselves accept one that does not, silently.

The measure is the model's own checkpoint, which also says what may stay unfilled, as padding does.
"""

from collections import Counter

from weightwire.errors import LayoutMismatch, first_few
from weightwire.integrations.engine.blueprint import Blueprint
from weightwire.integrations.engine.plan import Plan
from weightwire.integrations.engine.probes import Catalog
from weightwire.integrations.engine.supply import Version
from weightwire.integrations.engine.weights import Weights
from weightwire.layout.layers import layer_order

_FLOATS = {"float32", "float16", "bfloat16"}
_WAY_OUT = (
    "publish every tensor under the checkpoint's names, or list those that it leaves out as "
    '"frozen" in its metadata'
)


def require_whole(
    version: Version, plan: Plan, weights: Weights, checkpoint: Version | None
) -> None:
    what = str(version)
    if plan.out_of_reach and weights.homes:
        raise LayoutMismatch(
            f"The engine's loader holds on to {plan.out_of_reach!r}, so an update would miss it: "
            f"restart the engine at {what}"
        )
    _require_apart(version, plan, weights.blueprint)
    if checkpoint is not None:
        base = checkpoint.catalog
        _require_alike(what, plan, base)
        missing = base.keys() - plan.catalog.keys()
        if not (missing or plan.failure):
            return
        baseline = weights.plan_for(base)
        if not (baseline.failure or plan.failure):
            missing = (missing & baseline.used) - _made_up_for(plan, baseline)
        elif not baseline.failure:
            missing &= baseline.used
        if missing:
            names = first_few([repr(name) for name in sorted(missing, key=layer_order)])
            odd = sorted(map(repr, plan.catalog.keys() - base.keys()))
            instead = f", though it has {first_few(odd)}" if odd else ""
            raise LayoutMismatch(
                f"The model needs {names}, which {what} lacks{instead}: {_WAY_OUT}"
            )
        if not plan.failure or (baseline.failure and plan.catalog.keys() == base.keys()):
            return
    if plan.failure:
        raise LayoutMismatch(
            f"The engine's loader does not take the tensors of {what} ({plan.failure}): publish "
            "them under the names and shapes of the model's checkpoint"
        )
    if unfilled := gaps(plan, weights.blueprint):
        raise LayoutMismatch(
            f"Part of {first_few(unfilled)} is not in {what}: {_WAY_OUT}. If that part is only "
            "padding, start the engine with the model's checkpoint, to compare with"
        )


def gaps(plan: Plan, blueprint: Blueprint) -> list[str]:
    """The parameters that stay unfilled, but for single numbers, which have defaults."""
    filled = plan.covered.copy()
    for place in set(plan.zeroed):
        filled[place.block] += place.nbytes
    sizes = Counter[int]()
    for raw in blueprint.raws:
        if raw.place.nbytes > raw.place.dtype.itemsize:
            sizes[raw.place.block] = max(sizes[raw.place.block], raw.place.nbytes)
    short = [blueprint.blocks[number] for number in sizes - filled]
    return [] if plan.failure else [repr(block.path) for block in short if block.is_parameter]


def _made_up_for(plan: Plan, baseline: Plan) -> set[str]:
    """The checkpoint's names whose memory the version fills, as fused or tied tensors do."""
    short = set(baseline.covered - plan.covered)
    # A weight may fill its place as well without the scale that it should be multiplied by.
    shared = {p for name in baseline.written.keys() & plan.catalog for p in baseline.written[name]}
    return {
        name
        for name, places in baseline.written.items()
        if short.isdisjoint(place.block for place in places)
        and (name not in baseline.computed or shared.isdisjoint(places))
    }


def _require_apart(version: Version, plan: Plan, blueprint: Blueprint) -> None:
    """Frozen tensors come in a pull of their own, which would write over a tied or fused one."""
    frozen = plan.direct.keys() - version.catalog.keys()
    if not frozen:
        return
    taken = {place for name in plan.direct.keys() - frozen for place in plan.written[name]}
    overfull = {n for n, size in plan.covered.items() if size > blueprint.blocks[n].nbytes}
    clashing = [
        repr(name)
        for name in sorted(frozen, key=layer_order)
        if any(place in taken or place.block in overfull for place in plan.written[name])
    ]
    if clashing:
        raise LayoutMismatch(
            f"Tensors of {version} take the place of {first_few(clashing)}, which it calls frozen: "
            'narrow the patterns in its "frozen"'
        )


def _require_alike(what: str, plan: Plan, base: Catalog) -> None:
    """A loader takes its slice of a tensor that is too large, and casts any dtype to any other."""
    unlike = [
        f"{name!r} is {ours[1]} {list(ours[0])} and not {theirs[1]} {list(theirs[0])}"
        for name in sorted(plan.used & base.keys(), key=layer_order)
        if (ours := plan.catalog[name]) != (theirs := base[name])
        and not (ours[0] == theirs[0] and {ours[1], theirs[1]} <= _FLOATS)
    ]
    if unlike:
        raise LayoutMismatch(
            f"In {what}, {first_few(unlike)}: publish tensors like those of the model's checkpoint"
        )
