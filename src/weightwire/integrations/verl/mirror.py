"""A worker's own copy of the model in host memory, for deltas to be applied to.

verl's rollouts take a stream of tensors and lend none back, so their weights cannot be the base.
"""

from collections.abc import Iterator, Mapping

import weightwire as ww
from weightwire.integrations.verl.shares import Named
from weightwire.layout.layers import layer_order


class Mirror:
    def __init__(self) -> None:
        self._catalog: Mapping[str, object] = {}
        self._holding: ww.Holding | None = None

    def pull(self, client: "ww.Client", model: str, version: str) -> "ww.Holding":
        catalog = client.describe(model, version).tensors
        if catalog != self._catalog and self._holding is not None:
            self._holding.release(timeout=0)
            self._holding = None
        into = None if self._holding is None else dict(self._holding.tensors)
        self._holding, self._catalog = client.pull(model, version, into), catalog
        return self._holding


def copies_of(holding: "ww.Holding", device: str) -> Iterator[Named]:
    """In the order of a stream. They are copies because a rollout may keep or change them."""
    for name in sorted(holding.tensors, key=layer_order):
        yield name, holding.tensors[name].to(device, copy=True)
