"""What a rank serves to its peers while it is ready, checked each time against what it loaded."""

import json
import logging
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from weightwire.errors import WeightwireError, first_few
from weightwire.integrations.engine.processed import Processed
from weightwire.integrations.engine.supply import Recipe, Supply, Version, in_background
from weightwire.integrations.engine.weights import Weights
from weightwire.protocol.coordinator_pb2 import Name, Record
from weightwire.protocol.names import MAX_METADATA_BYTES
from weightwire.telemetry import printable
from weightwire.transfer.holding import Holding
from weightwire.transfer.verbs.revive import Proof, proof_of, prove, revive

log = logging.getLogger(__name__)


@dataclass
class Stock:
    """Tensors that may be served. Without a proof they never are."""

    proof: Proof | None
    tensors: Callable[[], Mapping[str, Any]]
    holding: Holding | None = None
    is_processed: bool = False


def stock_in_model(weights: Weights, holding: Holding, names: frozenset[str]) -> Stock:
    """The version's own shards, where post-processing has left them as they were."""
    plan, blueprint = weights.plan, weights.blueprint
    assert plan is not None
    return Stock(proof_of(holding), lambda: plan.views(blueprint.live_blocks(), names))


def processed_stock(
    supply: Supply, weights: Weights, recipe: Recipe, variant: str
) -> Callable[[], list[Stock]]:
    """Looks at the model now. The result digests it, and may be called while it runs."""
    processed = Processed(weights)
    notes = json.dumps(processed.notes() | {"of": recipe.content})
    why_not = processed.why_not_portable()
    if len(notes) > MAX_METADATA_BYTES:
        why_not = "post-processing derives too many numbers that are not in tensors"
    if why_not:
        log.info("Peers will post-process for themselves, because %s.", printable(why_not))
        return list
    tensors = processed.for_serving()
    record = Record(name=variant_name(recipe.version, variant), metadata_json=notes)
    return lambda: [Stock(prove(supply.node, record, tensors), tensors.copy, is_processed=True)]


def variant_name(version: Version, variant: str) -> Name:
    return Name(model=version.name.model, version=version.name.version, variant=variant)


class Offers:
    """Digests and the coordinator take time, so offers are made beside the engine's own work."""

    def __init__(self, supply: Supply, weights: Weights) -> None:
        self.stocks: list[Stock] = []
        self.altered = ""
        """The post-processed tensors that have changed since they were made, if any."""
        self._supply, self._weights = supply, weights
        self._under_way: Future[None] | None = None

    @property
    def variants(self) -> list[str]:
        served = [stock.proof for stock in self.stocks if stock.holding]
        return sorted({proof.record.name.variant for proof in served if proof})

    def open(self, more: Callable[[], list[Stock]] = list) -> None:
        self.wait()
        due = [(stock, stock.tensors()) for stock in self.stocks if not stock.holding]

        def offer() -> None:
            self.stocks += (added := more())
            for stock, tensors in [*due, *((stock, stock.tensors()) for stock in added)]:
                self._offer(stock, tensors)

        self._under_way = in_background(self._weights.engine.device, offer)
        self._under_way.add_done_callback(_log_failure)

    def wait(self) -> None:
        if self._under_way is not None:
            self._under_way.exception()

    def close(self) -> None:
        """The engine is waiting, so a reader that takes long goes on from somebody else."""
        self.wait()
        for stock in self.stocks:
            holding, stock.holding = stock.holding, None
            if holding is not None:
                holding.release(timeout=self._supply.settings.stall_timeout)

    def _offer(self, stock: Stock, tensors: Mapping[str, Any]) -> None:
        if stock.proof is None or not tensors:
            return
        in_part = not stock.is_processed
        stock.holding, changed = revive(self._supply.node, stock.proof, tensors, in_part=in_part)
        if changed:
            self._weights.is_inert = False
        if changed and stock.is_processed:
            self.altered = first_few(list(map(repr, changed)))
            log.warning("Not serving these weights, as %s changed after loading.", self.altered)


def _log_failure(future: "Future[None]") -> None:
    if (error := future.exception()) is not None:
        cause = None if isinstance(error, WeightwireError) else error
        log.warning("Not serving these weights: %s", error, exc_info=cause)
