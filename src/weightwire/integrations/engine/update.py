"""One live update of one rank: fetched and checked while the model runs, and then written."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any, NamedTuple

from weightwire.errors import InvalidInput, first_few
from weightwire.integrations.engine.coverage import require_whole
from weightwire.integrations.engine.mirror import Mirror
from weightwire.integrations.engine.offers import Offers, Stock, processed_stock, stock_in_model
from weightwire.integrations.engine.outcome import Outcome
from weightwire.integrations.engine.plan import Plan
from weightwire.integrations.engine.reload import Reload, keeping_later_changes
from weightwire.integrations.engine.replay import replay
from weightwire.integrations.engine.supply import Recipe, Supply, Version, in_background
from weightwire.integrations.engine.weights import Weights
from weightwire.layout.layers import layer_order
from weightwire.transfer.holding import Holding
from weightwire.transfer.verbs.revive import proof_of


class Context:
    """What outlasts one update."""

    def __init__(self, supply: Supply, weights: Weights, variant: str) -> None:
        self.supply, self.weights, self.variant = supply, weights, variant
        self.offers = Offers(supply, weights)
        self.bases: list[Version] = []
        """To compare a version with, and to take its frozen tensors from. The first that works."""
        self.intact: Recipe | None = None
        """What the model is known to have."""
        self.mirror: Mirror | None = None
        self.mirror_has: object = None
        """The mark of the last update that has fetched into it."""


class _Fetched(NamedTuple):
    holding: Holding
    names: frozenset[str]
    into: dict[str, Any]


class Update:
    def __init__(self, context: Context, version: Version, timeout: float | None) -> None:
        self.version, self.outcome = version, Outcome(form="the version's tensors")
        self.recipe: Recipe | None = None
        self._context, self._weights, self._timeout = context, context.weights, timeout
        self._fetched: list[_Fetched] = []
        self._kept: list[Stock] = []
        self._mirror: Mirror | None = None
        self._mark = object()
        self._step: Future[Any] = in_background(self._weights.engine.device, self._describe)

    @property
    def is_writing_buffers(self) -> bool:
        return self.recipe is not None and not self._step.done()

    @property
    def has_failed(self) -> bool:
        return self._step.done() and self._step.exception() is not None

    def advance(self, *, wait: bool) -> bool:
        """On the thread that runs the model. Says whether it is ready, or raises why it is not."""
        while wait or self._step.done():
            result = self._step.result()
            if self.recipe is not None:
                return True
            self._step = Future()
            try:
                self._plan(result)
            except Exception as error:  # noqa: BLE001  The loop raises it, now and when asked again.
                self._step.set_exception(error)
        return False

    def write(self, *, after_loss: bool) -> tuple[list[Stock], Callable[[], list[Stock]]]:
        """Returns what the rank may serve now, and how to make the rest."""
        context, weights, plan = self._context, self._weights, self._plan_made
        assert self.recipe is not None
        if (mirror := self._mirror) is None:
            if after_loss:  # The engines keep buffers through any sleep.
                blueprint, live = weights.blueprint, weights.blueprint.live_blocks().items()
                lost = {n: memory for n, memory in live if blueprint.blocks[n].is_parameter}
                plan.prepare(blueprint, lost)
            weights.plan, stocks = plan, list(self._kept)
            for holding, names, _ in self._fetched:
                holding.apply()
                stocks.append(stock := stock_in_model(weights, holding, names))
                stock.holding = holding
            self._fetched = []
            return stocks, list
        with weights.as_at_the_start(), keeping_later_changes(weights):
            reload = Reload(weights, mirror.on_device, plan.indirect)
            if plan.replays:  # With copies, for a loader may change what it is given.
                order = sorted(plan.streamed, key=layer_order)
                replay(weights.engine, plan, ((n, mirror.whole[n].clone()) for n in order))
            weights.note_unprocessed()
            with weights.engine.scope():
                reload.process()
        weights.plan, fetched, self._fetched = plan, self._fetched, []
        stocks = [Stock(proof_of(each.holding), each.into.copy, each.holding) for each in fetched]
        if weights.is_plain_for(plan):
            return stocks, list
        return stocks, processed_stock(context.supply, weights, self.recipe, context.variant)

    def is_stale(self) -> bool:
        """Since it was made, the model may have been written, or its name given to other bytes."""
        if self.recipe is None:
            return False
        return (
            (bool(self._kept) and self._context.intact is None)
            or (self._is_plain and not self._weights.is_plain_for(self._plan_made))
            or (self._mirror is not None and self._context.mirror_has is not self._mark)
            or self._weights.was_written
            or self._context.supply.is_superseded(self.version)
        )

    def discard(self) -> None:
        """Once its buffers are no longer being written."""
        self._step.add_done_callback(lambda _: self._release())

    def _release(self) -> None:
        while self._fetched:
            self._fetched.pop().holding.release(timeout=self._context.supply.settings.stall_timeout)

    def _describe(self) -> Version | None:
        context = self._context
        context.supply.described(self.version, self._timeout)
        context.offers.wait()  # It may yet find that the engine has changed the weights.
        return next(filter(None, map(context.supply.if_describable, context.bases)), None)

    def _plan(self, base: Version | None) -> None:
        context, weights = self._context, self._weights
        if weights.was_written:
            weights.adopt_present_tensors()
            context.offers.altered = ""
        if altered := context.offers.altered or first_few(weights.moved()):
            raise InvalidInput(
                f"The engine has changed {altered} since it loaded them, and an update would not "
                "repeat that: restart it at the version"
            )
        recipe = Recipe.of(self.version, base)
        plan = self._plan_made = weights.plan_for(recipe.catalog)
        require_whole(self.version, plan, weights, base)
        is_plain = self._is_plain = weights.is_plain_for(plan)
        if not is_plain and (tables := weights.unrepeatable()):
            raise InvalidInput(
                f"Loading changes {first_few(tables)} in a way that cannot be repeated: restart "
                "the engine at the version"
            )
        blocks = weights.blueprint.live_blocks() if is_plain else None
        self.recipe = recipe
        self._step = in_background(weights.engine.device, lambda: self._fetch(recipe, plan, blocks))

    def _fetch(self, recipe: Recipe, plan: Plan, live: dict[int, Any] | None) -> None:
        context = self._context
        if live is None:
            context.mirror_has = self._mark
            if context.mirror is None or context.mirror.plan is not plan:
                device = context.supply.settings.staging_device
                context.mirror = Mirror(self._weights.blueprint, plan, device)
            self._mirror = context.mirror
            self._mirror.make_room_for_streamed()
        with ExitStack() as on_failure:
            on_failure.callback(self._release)
            for version, names in recipe.parts:
                if self._mirror is not None:
                    into: dict[str, Any] = plan.views(self._mirror.blocks, names)
                    into |= {name: self._mirror.whole[name] for name in names & plan.streamed}
                elif version is not self.version and self._keep(version, names, plan):
                    continue
                else:
                    into = plan.views(live or {}, names)
                if into:
                    beside = self._weights.if_awake if self._mirror is None else None
                    holding = context.supply.fill(
                        version, into, staged_beside=beside, timeout=self._timeout
                    )
                    self._fetched.append(_Fetched(holding, names, into))
                    self.outcome.add(holding.report, self.outcome.form)
            on_failure.pop_all()
        self.outcome.seconds = sum(report.seconds for report in self.outcome.reports)

    def _keep(self, version: Version, names: frozenset[str], plan: Plan) -> bool:
        """Frozen tensors that the model has from that very version stay, and are still served."""
        context, blueprint = self._context, self._weights.blueprint
        parts = context.intact.parts if context.intact else []
        # The model counts too: all the folders of a Hub commit have one content id.
        wanted = version.name.model, version.content
        if not any((had.name.model, had.content) == wanted and names <= its for had, its in parts):
            return False
        proofs = filter(None, (stock.proof for stock in context.offers.stocks))
        proof = next((p for p in proofs if (p.record.name.model, p.record.content) == wanted), None)
        self._kept.append(Stock(proof, lambda: plan.views(blueprint.live_blocks(), names)))
        return True
