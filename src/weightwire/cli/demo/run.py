"""A random twin fills from a model's holder, and then several replicas do."""

import importlib.util
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from weightwire.cli.demo.swarm import REPLICA, run_swarm
from weightwire.cli.output import note, say, say_json
from weightwire.cli.worker import Worker
from weightwire.client import connect
from weightwire.coordinator.server import serve_privately
from weightwire.errors import InvalidInput, NotFound, TransferFailed, Unauthorized, Unavailable
from weightwire.layout.dtypes import CODE_OF
from weightwire.storage.reading.safetensors import header_for
from weightwire.telemetry import format_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ("model.safetensors", "config.json", "generation_config.json", "tokenizer*.json")
_HUB_SECONDS = 30.0
_Tell = Callable[[str], None]


def run_demo(as_json: bool) -> None:
    tell = note if as_json else say
    with serve_privately() as coordinator, tempfile.TemporaryDirectory() as scratch:
        tell(f"Started a coordinator on {coordinator.address}.")
        can_run = all(map(importlib.util.find_spec, ("torch", "transformers")))
        story = _move_and_run if can_run else _move_only
        result = story(
            coordinator.address, _download(coordinator.address, tell), Path(scratch), tell
        )
    if as_json:
        say_json(result)


def _download(server: str, tell: _Tell) -> str | None:
    tell(f"Fetching {MODEL} (269 MB, kept in the Hub's cache).")
    try:
        with connect(server) as client:
            return str(client.fetch(MODEL, include=_FILES, serve=False, timeout=_HUB_SECONDS).path)
    except (Unavailable, NotFound, Unauthorized, TransferFailed, InvalidInput) as error:
        tell(f"{error}.")
        tell("No network to the Hub, so this demo uses a generated Llama instead.")
        return None


def _move_and_run(server: str, folder: str | None, scratch: Path, tell: _Tell) -> dict[str, Any]:
    name = MODEL if folder else "generated-llama"
    with Worker(REPLICA) as first, Worker(REPLICA) as twin:
        folder = folder or first.call("generate_checkpoint", str(scratch))
        first.begin("load", folder)
        twin.begin("build_random", folder)
        tell(f"Process {first.result()} loaded {name} with transformers.")
        tell(f"Process {twin.result()} built a twin with random weights.")
        expected, before = first.call("answer"), twin.call("answer")
        tell(f"  Prompt:       {expected['prompt']}")
        tell(f"  Original:     {expected['text']}")
        tell(f"  Twin, before: {before['text'][:70]}")
        held = first.call("publish", server, name)
        report = twin.call("pull", server, name)
        _tell_report(report, tell)
        after = twin.call("answer")
        tell(f"  Twin, after:  {after['text']}")
        if after["tokens"] != expected["tokens"]:
            raise TransferFailed("The twin's tokens differ from the original's: please report this")
        tell(f"The twin answers with the same {len(after['tokens'])} tokens.")
        replicas = run_swarm(server, held, tell)
    tokens = {"original": expected["tokens"], "before": before["tokens"], "after": after["tokens"]}
    return {"model": name, "replicas": replicas, "report": report, "tokens": tokens}


def _move_only(server: str, folder: str | None, scratch: Path, tell: _Tell) -> dict[str, Any]:
    name = MODEL if folder else "generated-llama"
    with Worker(REPLICA) as first, Worker(REPLICA) as second:
        folder = folder or _write_embedding(scratch)
        held = first.call("hold_checkpoint", server, folder)
        tell(f"One process loaded {name}, and another now reads it from that one.")
        report = second.call("copy", server, held["model"], held["version"])
        _tell_report(report, tell)
        replicas = run_swarm(server, held, tell)
    tell("To see the copy answer a prompt, install torch and transformers: the `demo` extra.")
    return {"model": name, "replicas": replicas, "report": report, "tokens": None}


def _tell_report(report: dict[str, Any], tell: _Tell) -> None:
    moved, seconds = report["wire_bytes"], report["seconds"]
    transports = " and ".join(sorted({source["transport"] for source in report["sources"]}))
    tell(
        f"Pulled {format_bytes(moved)} in {seconds:.3f} s ({format_bytes(moved / seconds)}/s) "
        f"over the {transports} transport, with every byte checked."
    )
    for fallback in report["fallbacks"]:
        tell(f"  {fallback}")


def _write_embedding(folder: Path) -> str:
    """With neither torch nor a network, one random tensor of a Llama stands for all of it."""
    values = np.random.default_rng(0).random((32000, 512), dtype=np.float32)
    header = header_for([("model.embed_tokens.weight", CODE_OF["float32"], values.shape)], {})
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines((header, values.data))
    return str(folder)
