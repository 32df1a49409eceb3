"""A coordinator with replicas of one engine round it, and weights whose tokens are known."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.engines.support import models, servers
from tests.support.waiting import eventually
from weightwire.integrations import fleet

TRANSFER = ("--weight-transfer-config", '{"backend": "weightwire"}')
CHECKPOINTS = "the checkpoint's tensors"
PROCESSED = "a peer's post-processed tensors"


@dataclass
class Weights:
    """A checkpoint on the disk, and the name that it has or would have as a version."""

    model: str
    version: str
    folder: Path
    tokens: list

    @property
    def tensors(self):
        return load_file(self.folder / "model.safetensors")

    @property
    def nbytes(self):
        return sum(tensor.nbytes for tensor in self.tensors.values())


class Site:
    def __init__(self, kind, server, client, folder):
        self.kind, self.server, self.client, self.folder = kind, server, client, folder
        self._numbers, self._tokens = itertools.count(), []

    def weights(self, family, **changes):
        """New ones each time. Every prompt tells them from all the others."""
        seed = next(self._numbers)
        folder = self.folder / f"{family}-{seed}"
        if family == "permuted":
            models.save_permuted(folder, seed)
        elif family == "onload":
            models.save("llama", folder, seed, torch.bfloat16)
        else:
            models.save(family, folder, seed, **changes)
        return self.saved(family, f"step-{seed}", folder)

    def saved(self, model, version, folder):
        tokens = models.greedy_tokens(folder)
        for others in self._tokens:
            assert all(ours != theirs for ours, theirs in zip(tokens, others, strict=True))
        self._tokens.append(tokens)
        return Weights(model, version, folder, tokens)

    def publish(self, weights, tensors=None, **how):
        tensors = weights.tensors if tensors is None else tensors
        return self.client.publish(weights.model, weights.version, tensors, **how)

    def published(self, family):
        self.publish(weights := self.weights(family))
        return weights

    def as_modelexpress(self):
        """The options for `start` of a replica that is set up for ModelExpress."""
        env = {"WEIGHTWIRE_SERVER": None, "MX_SERVER_ADDRESS": f"http://{self.server}"}
        return {"env": env} | ({"load_format": "modelexpress"} if self.kind == "vllm" else {})

    def start(self, model, *, at=None, flags=(), env=None, transfer=True, **options):
        """Returns at once. `model` is `Weights` or a name, and `at` the version to start at."""
        name = f"replica-{next(self._numbers)}"
        flags = [*(TRANSFER if transfer and self.kind == "vllm" else ()), *flags]
        if at is not None:
            extra = {"model": at.model, "version": at.version}
            flags += ["--model-loader-extra-config", json.dumps(extra)]
        ours = {
            "WEIGHTWIRE_SERVER": self.server,
            "WEIGHTWIRE_NAME": name,
            "WEIGHTWIRE_CACHE_DIR": self.folder / name,
        }
        options = {"load_format": "weightwire", "env": ours | (env or {})} | options
        engine = servers.start(self.kind, getattr(model, "folder", model), flags=flags, **options)
        engine.name = name
        return engine


def status(engine):
    return fleet.status(engine.url, api_key=engine.api_key)[0]


def offers(engine):
    return [rank["offers"] for rank in status(engine).ranks]


def offering(engine, *, processed=False):
    """Waits until it is ready and all its ranks serve peers, which they begin in the background."""
    engine.ready()
    eventually(lambda: all(any(each) if processed else "" in each for each in offers(engine)), 60)
    return engine


def loads(engine):
    return [rank["load"] for rank in status(engine).ranks]


def sources(engine):
    """The names of those from whom its ranks last took bytes."""
    return {source["name"] for load in loads(engine) for source in load["sources"]}


def load_lines(engine):
    return [
        line for line in engine.log.splitlines() if "weightwire: rank" in line and "loaded" in line
    ]


def update(engine, weights, **how):
    how = {"api_key": engine.api_key, "timeout": 60} | how
    return fleet.update(engine.url, weights.model, weights.version, **how)[0]


def refusal(engine, weights, **how):
    """The report of an update that fails."""
    with pytest.raises(fleet.UpdateFailed) as failure:
        update(engine, weights, **how)
    (report,) = failure.value.reports
    return report


def assert_runs(engine, weights):
    report = status(engine)
    assert (report.state, report.error) == ("serving", None)
    assert (report.model, report.version) == (weights.model, weights.version)
    assert engine.label() == weights.version
    assert engine.tokens() == weights.tokens


def assert_refuses(engine, weights, *words, **how):
    """The error has all the words, and the engine goes on as it was."""
    before, tokens, label = status(engine), engine.tokens(), engine.label()
    report = refusal(engine, weights, **how)
    assert all(word in report.error for word in words), report.error
    assert (report.state, report.version, engine.label()) == ("serving", before.version, label)
    assert engine.tokens() == tokens
