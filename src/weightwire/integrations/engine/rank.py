"""One rank of an engine, from its cold start to its exit. The plug-ins call only this.

Every method runs on the thread that runs the model, between its steps.
"""

import gc
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from weightwire.errors import Conflict, InvalidInput, TransferFailed, WeightwireError
from weightwire.integrations.compile_caches import CompileCaches
from weightwire.integrations.engine.base import Engine
from weightwire.integrations.engine.cold import ColdStart
from weightwire.integrations.engine.files import fetch_small_files
from weightwire.integrations.engine.offers import Stock
from weightwire.integrations.engine.options import Options
from weightwire.integrations.engine.outcome import Outcome
from weightwire.integrations.engine.supply import Supply, Version, in_background
from weightwire.integrations.engine.turn import Turn
from weightwire.integrations.engine.update import Context, Update
from weightwire.integrations.engine.weights import Weights
from weightwire.integrations.hooks import wrap
from weightwire.protocol.names import checked_name
from weightwire.telemetry import printable

log = logging.getLogger(__name__)

_LOST = "sleep has discarded its weights: update it"
_FOREIGN = "something other than weightwire has written its weights"


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """An engine has millions of objects, and our many small ones would have them all visited."""
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class Rank:
    def __init__(self, engine: Engine, options: Options, cache_key: Mapping[str, str]) -> None:
        self.engine, self.supply, self.outcome = engine, Supply(), Outcome()
        self.version: Version | None = None
        self.problem = ""
        """Why the weights are not those of `version`, if they are not."""
        self.is_torn = self.is_asleep = False
        self.due: Update | None = None
        """What it has promised to write when it wakes."""
        self.turn = Turn()
        self.update: Update | None = None
        self.caches = CompileCaches(self.supply, options.checkpoint, cache_key)
        self._options = options
        self._pin_checkpoint = cache(lambda: self.supply.pin(options.checkpoint, options.revision))
        self._context: Context | None = None
        self._unsupported = ""
        self._timeout: float | None = None  # The last caller's.
        self._is_ready = self._is_loading = False

    @property
    def offered(self) -> list[str]:
        return self._context.offers.variants if self._context else []

    def checkpoint_names(self) -> Iterator[str]:
        """For an engine that builds its model to suit them. Nothing is read until they are."""
        with suppress(WeightwireError):
            pinned = self._pin_checkpoint()
            yield from self.supply.described(pinned, self.supply.settings.stall_timeout).catalog

    @_without_full_collections()
    def start(self) -> None:
        """Fill the model and post-process it, or raise."""
        self.caches.install()
        began, engine = time.perf_counter(), self.engine
        try:
            if why_not := engine.why_not_loadable():
                raise InvalidInput(why_not)
            engine.take_over()
            weights = Weights(engine)
        except InvalidInput as error:
            self._start_without_us(str(error))
        else:
            (cold := ColdStart(self.supply, weights, self._options)).run(self._pin_checkpoint)
            self.version, self.outcome = cold.version, cold.outcome
            self._context = context = Context(self.supply, weights, cold.variant)
            context.offers.stocks, context.intact = cold.stocks, cold.recipe
            context.bases = [each for each in (cold.checkpoint, cold.version) if each]
            wrap(engine.model, "load_weights", self._loading)
        self.outcome.seconds = time.perf_counter() - began
        log.info("%s loaded %s: %s", self._who, self.version or "its weights", self.outcome)

    def ready(self, *, with_code: bool) -> None:
        """After warm-up, when no more graphs are captured."""
        if not self._is_ready:
            self._is_ready = True
            self.offer()
            if not os.path.isabs(self._options.checkpoint):
                in_background(self.engine.device, lambda: self._serve_files(with_code))
        self.caches.publish()

    def sleep(self, *, discards: bool) -> None:
        self.withdraw()
        self._set_asleep(True)
        self.supply.node.let_go_of_memory()
        if discards and not self.is_torn:
            self._lose(_LOST)

    def wake(self) -> bool:
        """Returns whether an update was due. If that has failed, the rank is torn."""
        if not self.is_asleep:
            return False
        self._set_asleep(False)
        if self.due is None:
            self.offer()
            return False
        name = self.due.version.name
        try:
            self.apply(name.model, name.version)
        except WeightwireError as error:
            if not self.is_torn:  # The engine already calls itself by the new version.
                self.is_torn = True
                self._lose(f"the update that was due on waking failed, so retry it: {error}")
            self._forget_due()
            log.error("%s: %s", self._who, self.problem)
        return True

    def give_up(self) -> None:
        """Before the engine writes its weights by some other way."""
        self.withdraw()
        self._lose(_FOREIGN)
        self.version, self.is_torn = None, False
        self._forget_due()
        if self._context is not None:
            self._context.offers.stocks, self._context.weights.plan = [], None
            self._context.weights.was_written = True

    def close(self) -> None:
        self.withdraw()
        self.caches.close()
        self.supply.close()

    def prefetch(self, model: str, version: str, timeout: float | None = None) -> Update:
        """Begins, or goes on with the same version where it was left."""
        if why_not := self._unsupported or self.engine.why_not_updatable():
            raise InvalidInput(f"This engine cannot be updated: {why_not}")
        name, context = checked_name(model, version), self._context
        assert context is not None
        self._timeout = self._timeout if timeout is None else timeout
        if self.update is not None and self.update.version.name != name:
            self._set_aside()
        if self.update is None and self.due is not None and self.due.version.name == name:
            self.update = self.due
        if self.update is not None and (self.update.has_failed or self.update.is_stale()):
            self._set_aside()
        if self.update is None:
            known = (base for base in context.bases if base.name == name and base.origin)
            self.update = Update(context, next(known, Version(name)), self._timeout)
        return self.update

    @_without_full_collections()
    def apply(self, model: str, version: str) -> None:
        """All ranks write, or none does. One that is asleep writes when it wakes."""
        update, content = None, ""
        with self._together(lambda: content):
            (update := self.prefetch(model, version)).advance(wait=True)
            content = update.recipe.content if update.recipe else ""
        assert update is not None and self._context is not None
        self._forget_due()
        if self.is_asleep:
            self.due = update
            return
        context, was_lost, began = self._context, bool(self.problem), time.perf_counter()
        self.is_torn = True
        try:
            with self._together():
                context.offers.close()
                self._lose(f"it is being updated to {update.version}")
                self._is_loading = True
                context.offers.stocks, more = update.write(after_loss=was_lost)
                self.update = None
        except WeightwireError as error:
            self.problem = f"its update to {update.version} failed half-way, so retry it: {error}"
            raise TransferFailed(f"This engine must stay paused, for {self.problem}") from error
        finally:
            self._is_loading = False
            self.turn.renew()
        self.version, self.outcome, context.intact = update.version, update.outcome, update.recipe
        self.is_torn, self.problem = False, ""
        self.offer(more)
        took = time.perf_counter() - began
        log.info("%s wrote %s in %.3f s: %s", self._who, self.version, took, self.outcome)

    def reload(self) -> None:
        """Fetch what it runs once more, and write it."""
        assert self.version is not None
        self.apply(self.version.name.model, self.version.name.version)

    @property
    def _who(self) -> str:
        return f"weightwire: rank {self.engine.place}"

    @contextmanager
    def _together(self, content: Callable[[], str] = str) -> Iterator[None]:
        """A failure at any rank is one at all. Each must get here, or the others wait for ever."""
        failure: Exception | None = None
        try:
            yield
        except Exception as error:
            failure = error
            if not isinstance(error, WeightwireError):
                log.exception("%s failed.", self._who)
        said = f"at rank {self.engine.place}, {str(failure) or repr(failure)}" if failure else ""
        heard = self.engine.gather((said, content()), across_stages=True)
        if isinstance(failure, WeightwireError):
            raise failure
        if reason := next((reason for reason, _ in heard if reason), ""):
            raise TransferFailed(printable(reason), self.is_torn) from failure
        if len({content for _, content in heard}) > 1:
            self._set_aside()
            raise Conflict("The ranks have fetched different bytes under one name: try again")

    def _start_without_us(self, why: str) -> None:
        if self._options.version:
            raise InvalidInput(f"This engine cannot start at a version, because {why}")
        self._unsupported = why
        self.outcome = Outcome([f"weightwire was passed over: {why}"], "the engine's own loader")
        self.engine.load_stock()
        with self.engine.scope():
            self.engine.process()

    def _loading(self, load_weights: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        context = self._context
        if not (self._is_loading or (context and context.weights.is_tracing)):
            self.give_up()
        return load_weights(*args, **kwargs)

    def _set_aside(self) -> None:
        """The one that is due keeps its bytes, for the next may be refused."""
        if (update := self.update) is not None:
            if update.is_writing_buffers:
                raise Conflict(f"This engine is still fetching {update.version}: try again later")
            if update is not self.due:
                update.discard()
            self.update = None

    def _forget_due(self) -> None:
        due, self.due = self.due, None
        if due is not None and due is not self.update:
            due.discard()

    def _set_asleep(self, is_asleep: bool) -> None:
        self.is_asleep = is_asleep
        if self._context is not None:
            with self._context.weights.falling_asleep:
                self._context.weights.is_asleep = is_asleep

    def _lose(self, why: str) -> None:
        self.problem = why
        if self._context is not None:
            self._context.intact = None

    def offer(self, more: Callable[[], list[Stock]] = list) -> None:
        is_unfit = self.problem or self.is_asleep or self.engine.why_not_offered()
        if self._context and self._is_ready and not is_unfit:
            self._context.offers.open(more)

    def withdraw(self) -> None:
        if self._context is not None:
            self._context.offers.close()

    def _serve_files(self, with_code: bool) -> None:
        uri, revision = self._options.checkpoint, self._options.revision or None
        try:
            fetch_small_files(self.supply, uri, revision, with_code=with_code, serve=True)
        except WeightwireError as error:
            log.info("Not serving the config and the tokenizer: %s", error)
