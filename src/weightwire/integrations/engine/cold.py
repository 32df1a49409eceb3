"""A cold start: each way to fill a new model, from the best to the last."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain

import torch
from torch import Tensor

from weightwire.errors import Conflict, LayoutMismatch, NotFound, WeightwireError, first_few
from weightwire.integrations.engine.coverage import gaps, require_whole
from weightwire.integrations.engine.identity import variant_of
from weightwire.integrations.engine.mirror import Mirror
from weightwire.integrations.engine.offers import (
    Stock,
    processed_stock,
    stock_in_model,
    variant_name,
)
from weightwire.integrations.engine.options import Options
from weightwire.integrations.engine.outcome import Outcome
from weightwire.integrations.engine.plan import Plan
from weightwire.integrations.engine.probes import nbytes_of
from weightwire.integrations.engine.processed import Processed, adopt_loaders_marks
from weightwire.integrations.engine.reload import Reload
from weightwire.integrations.engine.replay import replay
from weightwire.integrations.engine.supply import Recipe, Supply, Version
from weightwire.integrations.engine.weights import Weights
from weightwire.protocol.names import checked_name, storage_content
from weightwire.transfer.verbs.revive import proof_of

log = logging.getLogger(__name__)


class ColdStart:
    def __init__(self, supply: Supply, weights: Weights, options: Options) -> None:
        self.outcome = Outcome()
        self.version: Version | None = None
        self.checkpoint: Version | None = None
        self.recipe: Recipe | None = None
        """Unless it took a peer's post-processed tensors, or the engine loaded it."""
        self.stocks: list[Stock] = []
        self.variant = variant_of(weights)
        self._supply, self._weights, self._options = supply, weights, options
        self._content = ""  # Of the version, without the frozen tensors.
        self._engine, self._blueprint = weights.engine, weights.blueprint
        self._is_deferred = any(block.is_deferred for block in self._blueprint.blocks)

    def run(self, pin_checkpoint: Callable[[], Version]) -> None:
        """Raises, or leaves the model whole and post-processed."""
        options, passed_over = self._options, self.outcome.passed_over
        try:
            self.checkpoint = pin_checkpoint()
        except WeightwireError as error:
            passed_over += [] if options.version else [f"the checkpoint was passed over: {error}"]
        self.version = self.checkpoint
        if options.version:
            self.version = Version(checked_name(options.model, options.version))
            # Nothing else has those weights, so there is no falling back.
            if not self._take_processed():
                self._take_shards(self.version)
            return self._require_one_content()
        if self._take_processed():
            return
        try:
            if self.version is not None:
                return self._take_shards(self.version)
        except WeightwireError as error:
            passed_over.append(f"peers and storage were passed over: {error}")
        self._leave_to_engine()

    def _take_processed(self) -> bool:
        """The ranks decide together, since post-processing may have them exchange numbers."""
        found, why_not = None, "there is no checkpoint"
        if self.version is not None:
            try:
                found, why_not = self._find_processed(self.version), ""
            except NotFound:
                why_not = "no replica of this layout offers them"
            except WeightwireError as error:
                why_not = str(error)
        if not (why_not := self._anyones(why_not)):
            assert found is not None
            with ExitStack() as held:
                try:
                    self._pull_processed(found, held)
                except Exception as error:
                    log.debug("Could not take a peer's tensors.", exc_info=True)
                    why_not = str(error) or repr(error)
                why_not = self._anyones(why_not)
            if not why_not:
                return True
            self._start_afresh()
        if self.version is not None:
            self.outcome.passed_over.append(f"post-processed tensors were passed over: {why_not}")
        return False

    def _find_processed(self, version: Version) -> Version:
        found = self._supply.described(Version(variant_name(version, self.variant)), 0)
        if version.origin is not None:
            content = storage_content(version.name.version)
        else:
            try:
                content = self._recipe(self._supply.described(version, 0)).content
            except NotFound:  # All who have it took it as we will.
                return found
        if found.metadata.get("of") != content:
            raise LayoutMismatch("they were made from other bytes under the same name")
        return found

    def _pull_processed(self, found: Version, held: ExitStack) -> None:
        weights, engine = self._weights, self._engine
        if self._is_deferred:
            process = Reload(weights, self._blank, set()).process
        else:
            process = engine.process
            for raw, tensor in self._blueprint.occupants():
                if tensor is not None and self._blueprint.blocks[raw.place.block].is_parameter:
                    _make_blank(tensor.data)
        with weights.watched():
            engine.prepare_blank()
        adopt_loaders_marks(weights, found.metadata)
        weights.process(process)
        weights.is_inert = False
        (processed := Processed(weights)).adopt(found.metadata)
        patience = self._supply.settings.stall_timeout  # There are other ways to the weights.
        holding = held.enter_context(self._supply.fill(found, processed.tensors, timeout=patience))
        self.stocks = [Stock(proof_of(holding), processed.for_serving().copy, is_processed=True)]
        self.outcome.add(holding.report, "a peer's post-processed tensors")
        self._content = str(found.metadata.get("of")).partition(" ")[0]

    def _take_shards(self, version: Version) -> None:
        weights, blueprint = self._weights, self._blueprint
        recipe = self._recipe(self._supply.described(version))
        plan = weights.plan_for(recipe.catalog)
        if version is not self.checkpoint:
            require_whole(version, plan, weights, self._base())
        elif unfilled := gaps(plan, blueprint):
            log.warning("The checkpoint leaves part of %s unfilled.", first_few(unfilled))
        weights.plan = plan
        mirror = Mirror(blueprint, plan, "cpu") if self._is_deferred else None
        self._pull_direct(recipe, plan, mirror.blocks if mirror else blueprint.live_blocks())
        reload = mirror and Reload(weights, mirror.on_device, plan.indirect)
        result = plan.result
        if plan.replays:
            with weights.watched():
                result = replay(self._engine, plan, self._streamed(recipe, plan))
        self._engine.settle(result)
        weights.process(reload.process if reload else self._engine.process)
        self.recipe, self._content = recipe, version.content
        if not weights.is_plain_for(plan):
            self.stocks += processed_stock(self._supply, weights, recipe, self.variant)()

    def _pull_direct(self, recipe: Recipe, plan: Plan, blocks: dict[int, Tensor]) -> None:
        """Nothing of this may outlive it, or post-processing could not free what it replaces."""
        plan.zero_padding(blocks)
        with ExitStack() as held:  # Until then it relays to those who start with it.
            for part, names in recipe.parts:
                if views := plan.views(blocks, names):
                    holding = held.enter_context(self._supply.fill(part, views))
                    self.stocks.append(stock_in_model(self._weights, holding, names))
                    self.outcome.add(holding.report, "the checkpoint's tensors")

    def _streamed(self, recipe: Recipe, plan: Plan) -> Iterator[tuple[str, Tensor]]:
        parts = [(version, names & plan.streamed) for version, names in recipe.parts]
        self.outcome.add_streamed(
            len(plan.streamed), sum(nbytes_of(plan.catalog, n) for n in plan.streamed), plan.failure
        )
        return chain(*(self._supply.whole_tensors(*part) for part in parts if part[1]))

    def _require_one_content(self) -> None:
        """Each rank has looked the name up for itself."""
        if len(set(self._engine.gather(self._content, across_stages=True))) > 1:
            raise Conflict(
                f"While the ranks loaded {self.version}, it was published again with other bytes: "
                "start the engine again"
            )

    def _leave_to_engine(self) -> None:
        if self._is_deferred or self._weights.plan is not None:
            self._start_afresh(with_memory=True)
        self.version, self.outcome.form = None, "the engine's own loader"
        self._engine.load_stock()
        self._weights.process(self._engine.process)

    def _start_afresh(self, *, with_memory: bool = False) -> None:
        self.stocks, self.outcome = [], Outcome(passed_over=self.outcome.passed_over)
        self._weights.start_afresh(with_deferred=with_memory)

    def _recipe(self, version: Version) -> Recipe:
        return Recipe.of(version, self._base() if version.frozen else None)

    def _base(self) -> Version | None:
        return self._supply.if_describable(self.checkpoint)

    def _anyones(self, why_not: str) -> str:
        reasons = self._engine.gather(why_not, across_stages=False)
        return why_not or next((f"at another rank, {reason}" for reason in reasons if reason), "")

    def _blank(self, number: int) -> Tensor:
        memory = self._blueprint.new_block(number, is_loaded=False)
        if self._blueprint.blocks[number].is_parameter:
            place = next(raw.place for raw in self._blueprint.raws if raw.place.block == number)
            _make_blank(place.over(memory))
        return memory


def _make_blank(tensor: Tensor) -> None:
    """Values that are valid as scales and as indices."""
    if tensor.is_floating_point() and tensor.dtype != getattr(torch, "float4_e2m1fn_x2", None):
        tensor.fill_(1)
    else:
        tensor.zero_()
