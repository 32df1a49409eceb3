"""A rank's end of the requests that `fleet` sends through the engine's own HTTP server."""

import logging
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from weightwire.errors import InvalidInput, WeightwireError
from weightwire.integrations.engine.files import fetch_adapter
from weightwire.integrations.engine.rank import Rank
from weightwire.integrations.engine.supply import in_background
from weightwire.integrations.fleet.messages import PROTOCOL
from weightwire.protocol.names import check_text, checked_name
from weightwire.settings import timeout_argument
from weightwire.transfer.holding import Holding

log = logging.getLogger(__name__)

_OVERTAKEN = "Another update has taken this one's place: try again"


class Control:
    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self._adapters: dict[str, Holding] = {}
        self._fetches: dict[str, tuple[tuple[str, str], Future[Holding]]] = {}

    def answer(self, request: object, why_not_updatable: str = "") -> dict[str, Any]:
        """It never raises, because a rank that did would be out of step with the others."""
        try:
            reply = self._do(request, why_not_updatable)
        except Exception as error:
            if not isinstance(error, WeightwireError):
                log.exception("weightwire failed.")
            reply = {"error": str(error) or repr(error), "kind": type(error).__name__}
        return self.status() | reply

    def status(self) -> dict[str, Any]:
        rank, version = self.rank, self.rank.version
        due = rank.due.version.name if rank.due else None
        return {
            "protocol": PROTOCOL,
            "rank": rank.engine.place,
            "model": version and version.name.model,
            "version": version and version.name.version,
            "problem": rank.problem,
            "torn": rank.is_torn,
            "asleep": rank.is_asleep,
            "due": due and due.version,
            "offers": rank.offered,
            "adapters": {name: [h.model, h.version] for name, h in self._adapters.items()},
            "load": rank.outcome.as_json(),
            "compile_caches": rank.caches.report(),
        }

    def _do(self, request: object, why_not_updatable: str) -> dict[str, Any]:
        if not isinstance(request, Mapping) or request.get("protocol") != PROTOCOL:
            raise InvalidInput(
                f"This engine's weightwire takes requests of protocol {PROTOCOL}: upgrade it, or "
                "send them with weightwire.integrations.fleet"
            )
        step, caller, turn = request.get("step"), request.get("caller"), self.rank.turn
        if step == "resume" and not self.rank.is_torn:  # From the engine, as it is about to.
            turn.has_paused = False
        if step == "leave":
            turn.leave(caller)
        if step in ("status", "resume", "leave"):
            return {}
        model, version = (check_text(key, request.get(key)) for key in ("model", "version"))
        timeout = timeout_argument(request.get("timeout"), self.rank.supply.settings)
        if step not in ("prefetch", "poll", "pause", "apply"):
            raise InvalidInput(f"There is no step {repr(step)[:80]}: upgrade this weightwire")
        if step == "prefetch" and not turn.take(caller):
            return {"busy": True}
        if not turn.keep(caller):
            raise InvalidInput(_OVERTAKEN)
        if step == "pause":
            turn.has_paused |= bool(request.get("is_serving"))
            return {"resumes": turn.has_paused}
        if (name := request.get("lora")) is not None:
            return self._adapter(step, check_text("lora", name), (model, version), timeout)
        if why_not_updatable:
            raise InvalidInput(f"This engine cannot be updated: {why_not_updatable}")
        if step == "apply":
            self.rank.apply(model, version)
            return {}
        update = self.rank.update if step == "poll" else self.rank.prefetch(model, version, timeout)
        if update is None or update.version.name != checked_name(model, version):
            raise InvalidInput(_OVERTAKEN)
        return {"ready": update.advance(wait=False)}

    def _adapter(
        self, step: str, name: str, wanted: tuple[str, str], timeout: float
    ) -> dict[str, Any]:
        supply, device = self.rank.supply, self.rank.engine.device
        if step == "prefetch":
            self._drop_fetch(name)
            future = in_background(device, lambda: fetch_adapter(supply, *wanted, timeout))
            self._fetches[name] = wanted, future
        if name not in self._fetches or self._fetches[name][0] != wanted:
            raise InvalidInput(_OVERTAKEN)
        if not (future := self._fetches[name][1]).done():
            return {"ready": False}
        holding = future.result()
        if step == "apply":  # The engine has loaded it.
            del self._fetches[name]
            if (old := self._adapters.get(name)) is not None:
                in_background(device, old.release)
            self._adapters[name] = holding
        return {"ready": True, "path": str(holding.path)}

    def _drop_fetch(self, name: str) -> None:
        def release(future: Future[Holding]) -> None:
            if future.exception() is None:
                future.result().release(timeout=0)

        if name in self._fetches:
            self._fetches.pop(name)[1].add_done_callback(release)
