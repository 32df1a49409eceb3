"""The names that programs import, and those by which other programs load the plug-ins."""

import dataclasses
import importlib
import inspect
import tomllib
from pathlib import Path

import torch

import weightwire as ww
from weightwire.integrations import fleet, sglang, vllm
from weightwire.integrations.engine.options import Options as EngineOptions
from weightwire.integrations.verl.options import Options as VerlOptions
from weightwire.settings import Settings

ROOT = Path(__file__).parents[3]
_INTEGRATIONS = ("compile_caches", "fleet", "megatron", "modelexpress", "transformers")
_MADE_BY_USERS = ("Shard", "Identity", "CompileCaches")  # The other classes come from calls.


def names():
    with ww.serve() as coordinator, ww.connect(coordinator.address) as client:
        holding = client.publish("model", "1", {"w": torch.ones(1)})
        source = client.pull("model", "1").report.sources[0]
    errors = ww.TransferFailed(""), fleet.UpdateFailed("")
    examples = {type(each): each for each in (coordinator, client, holding, *errors)}
    facts = {"weightwire.__version__": type(ww.__version__).__name__}
    for path in ("weightwire", *(f"weightwire.integrations.{name}" for name in _INTEGRATIONS)):
        module = importlib.import_module(path)
        for name in module.__all__:
            if isinstance(value := getattr(module, name), type):
                facts |= _of_class(f"{path}.{name}", value, examples.get(value))
            else:
                facts |= _of_callable(f"{path}.{name}", inspect.signature(value), "function")
    return facts | {f"weightwire.Report.sources[].{name}": "attribute" for name in vars(source)}


def plug_ins():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    settings = {field.name for field in dataclasses.fields(Settings)}
    groups = {
        "Extras": project["optional-dependencies"],
        "Programs": project["scripts"],
        "Entry points": [f"{g}:{n}" for g, names in project["entry-points"].items() for n in names],
        "vLLM's `--load-format`": [vllm.FORMAT, vllm.STOCK],
        "SGLang's `--load-format`": [sglang.FORMAT],
        "`--model-loader-extra-config`": EngineOptions._fields,
        "verl's `engine_kwargs.weightwire`, with any setting": [
            name for name in VerlOptions._fields if name not in {*settings, "settings"}
        ],
    }
    return {f"{group}({name})": "" for group, names in groups.items() for name in names}


def _of_class(path, kind, example):
    facts = {path: "class"}
    if kind.__name__ in _MADE_BY_USERS:
        facts |= _of_callable(path, inspect.signature(kind), "class")
    members = {*dir(kind), *(vars(example) if example is not None else ())}
    if dataclasses.is_dataclass(kind):
        members |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, Exception):
        members -= set(dir(Exception))
        facts |= {f"{path} < {base.__name__}": "base" for base in kind.__mro__[1:-2]}
    if "__enter__" in members:
        facts[f"{path} with"] = "context manager"
    for name in sorted(name for name in members if not name.startswith("_")):
        if inspect.isroutine(member := getattr(kind, name, None)) and not hasattr(member, "func"):
            signature = inspect.signature(member)
            without_self = signature.replace(parameters=list(signature.parameters.values())[1:])
            facts |= _of_callable(f"{path}.{name}", without_self, "method")
        else:
            facts[f"{path}.{name}"] = "attribute"
    return facts


def _of_callable(path, signature, what):
    facts = {path: what}
    for position, each in enumerate(signature.parameters.values()):
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        place = "keyword" if each.kind is each.KEYWORD_ONLY else f"position {position}"
        place += " only" * (each.kind is each.POSITIONAL_ONLY)
        need = "required" if each.default is each.empty else f"default {each.default!r}"
        facts[f"{path}({stars}{each.name})"] = "any" if stars else f"{place}, {need}"
    return facts
