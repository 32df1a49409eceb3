"""The routes by which each engine is asked, paused and updated."""

import json
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from types import UnionType
from typing import Any

from weightwire.documents import parse_json
from weightwire.errors import InvalidInput, NotFound, Unauthorized
from weightwire.integrations.fleet.link import Link, Refused
from weightwire.integrations.fleet.messages import PROTOCOL, Answer

_NO_FLAG = "start it with --load-format weightwire"
_STATUS: dict[str, type | UnionType] = {
    **dict.fromkeys(("model", "version", "problem"), str | None),
    **dict.fromkeys(("torn", "asleep"), object),
}


class Dialect(ABC):
    pauses_for_adapters = False
    _FIELDS: Mapping[str, type | UnionType] = _STATUS

    def __init__(self, link: Link) -> None:
        self.link = link
        self._caller = uuid.uuid4().hex

    def ask(self, step: str, **fields: Any) -> list[Answer]:
        """Each rank's answer."""
        request = {"protocol": PROTOCOL, "step": step, "caller": self._caller, **fields}
        try:
            answers: list[Answer] = self._ask(request)
            if (newest := max(answer["protocol"] for answer in answers)) > PROTOCOL:
                raise InvalidInput(f"It speaks protocol {newest}: upgrade weightwire here")
            if all(answer["protocol"] == PROTOCOL and self._fits(answer) for answer in answers):
                return answers
        except (LookupError, TypeError, ValueError):
            pass
        raise InvalidInput(f"It does not answer as weightwire does: {_NO_FLAG}")

    def require(self, step: str, **fields: Any) -> list[Answer]:
        answers = self.ask(step, **fields)
        if errors := [answer["error"] for answer in answers if "error" in answer]:
            raise Refused(errors[0])
        return answers

    def _fits(self, answer: Answer) -> bool:
        """Has the fields that every step is answered with."""
        return all(isinstance(answer[name], kind) for name, kind in self._FIELDS.items())

    @abstractmethod
    def is_paused(self, answers: list[Answer]) -> bool: ...

    @abstractmethod
    def pause(self, *, aborts: bool) -> None:
        """Running requests lose their KV cache, which the old weights made."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def apply(self, model: str, version: str, *, is_asleep: bool) -> None:
        """Write the weights, and leave no prefix cached."""

    @abstractmethod
    def load_adapter(self, name: str, path: str, answers: list[Answer]) -> None: ...

    @abstractmethod
    def _ask(self, request: dict[str, Any]) -> Any: ...


class Vllm(Dialect):
    pauses_for_adapters = True  # It caches prefixes by the adapter's name.
    _has_flag = False

    def is_paused(self, answers: list[Answer]) -> bool:
        match self.link.get("/is_paused"):
            case {"is_paused": is_paused}:
                return bool(is_paused)
        raise InvalidInput("Its /is_paused does not answer as vLLM's does: check the URL")

    def pause(self, *, aborts: bool) -> None:
        self.link.post(f"/pause?mode={'abort' if aborts else 'keep'}&clear_cache=true")

    def resume(self) -> None:
        self.link.post("/resume")

    def apply(self, model: str, version: str, *, is_asleep: bool) -> None:
        if is_asleep:  # vLLM's own steps would touch memory that is not there.
            self.require("apply", model=model, version=version)
            self.link.post("/update_weight_version", {"new_version": version})
            return
        self.link.post("/start_weight_update")
        self.link.post("/update_weights", {"update_info": {"model": model, "version": version}})
        self.link.post("/finish_weight_update", {"weight_version": version})

    def load_adapter(self, name: str, path: str, answers: list[Answer]) -> None:
        body = {"lora_name": name, "lora_path": path, "load_inplace": True}
        try:
            self.link.post("/v1/load_lora_adapter", body)
        except NotFound as error:
            raise InvalidInput(
                f"{error}: start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            ) from None

    def _ask(self, request: dict[str, Any]) -> Any:
        # A call that fails at several ranks would leave vLLM's later answers out of step.
        if not self._has_flag:
            ranks = self.link.post("/collective_rpc", {"method": "__dir__"})["results"]
            self._has_flag = all("weightwire" in methods for methods in ranks)
        if not self._has_flag:
            return []
        body = {"method": "weightwire", "args": [json.dumps(request)]}
        return self.link.post("/collective_rpc", body)["results"]


class Sglang(Dialect):
    _FIELDS = _STATUS | {"paused": object, "adapter_paths": dict}

    def is_paused(self, answers: list[Answer]) -> bool:
        return any(answer["paused"] for answer in answers)

    def pause(self, *, aborts: bool) -> None:
        self.link.post("/pause_generation", {"mode": "retract"})
        if aborts:  # One that was still running would take another step, with the new weights.
            self.link.post("/abort_request", {"abort_all": True})

    def resume(self) -> None:
        self.link.post("/continue_generation", {"torch_empty_cache": False})

    def apply(self, model: str, version: str, *, is_asleep: bool) -> None:
        self.require("apply", model=model, version=version)

    def load_adapter(self, name: str, path: str, answers: list[Answer]) -> None:
        """It has no single step for this, so if it refuses the new one it gets the old again."""

        def load(folder: str) -> None:
            self.link.post("/load_lora_adapter", {"lora_name": name, "lora_path": folder})

        old = answers[0]["adapter_paths"].get(name)
        with suppress(Refused):  # It has none of that name.
            self.link.post("/unload_lora_adapter", {"lora_name": name})
        try:
            load(path)
        except Refused:
            if old is not None:
                with suppress(Refused):  # The first refusal is the one to report.
                    load(old)
            raise

    def _ask(self, request: dict[str, Any]) -> Any:
        body = {"handler": "weightwire", "payload": request}
        try:
            return parse_json(self.link.post("/plugin_weight_update", body)["message"])
        except Refused as error:
            raise InvalidInput(f"{error}: {_NO_FLAG}") from None


def dialect_at(link: Link) -> Dialect:
    with suppress(NotFound, Unauthorized):
        link.get("/is_paused")
        return Vllm(link)
    with suppress(NotFound, Unauthorized):
        link.get("/version")
        raise InvalidInput("vLLM has its routes for updates only with VLLM_SERVER_DEV_MODE=1")
    return Sglang(link)
