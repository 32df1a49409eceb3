"""Running the engine's loader for real, by a plan: for the streamed names and its side effects."""

from collections.abc import Iterator

from torch import Tensor

from weightwire.errors import LayoutMismatch, first_few
from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.plan import Copy, Plan
from weightwire.integrations.engine.probes import Probe, probes_for
from weightwire.layout.layers import layer_order


def replay(engine: Engine, plan: Plan, streamed: Iterator[tuple[str, Tensor]]) -> object:
    """Run the loader once, on all names, after the direct ones have landed."""
    listener, arrived = _Replayed(notes_copies=plan.copies is not None), dict[str, Tensor]()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name in sorted(plan.catalog, key=layer_order):
            if name not in plan.streamed:
                yield from probes_for(plan.catalog, [name], listener)
                continue
            while name not in arrived:
                arrived.update([next(streamed)])
            yield name, arrived.pop(name)

    with engine.scope():
        result = engine.load_weights(weights())
    if unlike := (plan.copies or set()) ^ (listener.copies or set()):
        raise _otherwise(frozenset(name for name, _, _ in unlike))
    return result


class _Replayed:
    def __init__(self, *, notes_copies: bool) -> None:
        self.copies = set[Copy]() if notes_copies else None

    def copied(self, target: Tensor, probe: Probe) -> None:
        """Its bytes are there already."""
        if self.copies is not None and target.numel():
            self.copies.update((name, probe.source, tuple(target.shape)) for name in probe.origins)

    def computed(self, names: frozenset[str], others: list[Tensor], written: list[Tensor]) -> None:
        raise _otherwise(names)


def _otherwise(names: frozenset[str]) -> LayoutMismatch:
    return LayoutMismatch(
        f"The loader treats {first_few(sorted(map(repr, names)))} otherwise than when it was "
        "traced: use the engine's own load format for this model"
    )
