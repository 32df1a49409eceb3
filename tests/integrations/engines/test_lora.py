"""A LoRA adapter travels as a folder, and is loaded while the engine runs."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from tests.integrations.engines.support.sites import assert_runs, refusal, status, update

RANK = 8
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
FLAGS = {
    "vllm": ["--enable-lora", "--max-lora-rank", RANK],
    "sglang": [
        *("--enable-lora", "--max-lora-rank", RANK, "--lora-backend", "torch_native"),
        *("--lora-target-modules", *TARGETS),
    ],
}


def adapter(site, base, version):
    """Published as PEFT saves one. Its tokens are those of `base` with it merged in."""
    generator = torch.Generator().manual_seed(int(version))
    merged, tensors = {name: t.clone() for name, t in base.tensors.items()}, {}
    for name in [name for name in merged if name.split(".")[-2] in TARGETS]:
        rows, columns = merged[name].shape
        a, b = (torch.randn(s, generator=generator) / 4 for s in ((RANK, columns), (rows, RANK)))
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        merged[name] += b @ a
    (folder := site.folder / f"adapter-{version}").mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    site.client.publish("adapter", version, folder)

    whole = shutil.copytree(base.folder, site.folder / f"merged-{version}")
    save_file(merged, whole / "model.safetensors", {"format": "pt"})
    return site.saved("adapter", version, whole)


@pytest.fixture(scope="module")
def base(site):
    return site.published("qwen3")


@pytest.fixture(scope="module")
def engine(site, base):
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "RIG_LORA": "1"}
    return site.start(base, at=base, flags=FLAGS[site.kind], env=env).ready()


def test_an_adapter_is_loaded_and_then_replaced_under_its_name(site, base, engine):
    update(engine, base)
    for version in "12":
        report = update(engine, weights := adapter(site, base, version), lora="tuned")
        assert report.ranks[0]["adapters"]["tuned"] == ["adapter", version]
        assert engine.tokens(lora="tuned") == weights.tokens
        assert_runs(engine, base)


def test_the_weights_below_an_adapter_are_updated(site, engine):
    new = site.published("qwen3")
    update(engine, weights := adapter(site, new, "3"), lora="kept")
    assert engine.tokens(lora="kept") != weights.tokens
    addresses = engine.addresses()
    update(engine, new)
    assert_runs(engine, new)
    assert engine.tokens(lora="kept") == weights.tokens
    assert engine.addresses() == addresses


def test_a_version_that_is_no_adapter_is_refused(base, engine):
    assert "adapter_config.json" in refusal(engine, base, lora="wrong").error
    assert "wrong" not in status(engine).ranks[0]["adapters"]


def test_an_adapter_that_the_engine_refuses_leaves_the_last_one(site, base, engine, tmp_path):
    update(engine, base)
    update(engine, good := adapter(site, base, "4"), lora="steady")
    bad = shutil.copytree(site.folder / "adapter-4", tmp_path / "bad")
    config = json.loads((bad / "adapter_config.json").read_text()) | {"r": 64}
    (bad / "adapter_config.json").write_text(json.dumps(config))
    site.client.publish("adapter", "5", bad)
    report = refusal(engine, replace(good, version="5"), lora="steady")
    assert report.state == "serving"
    assert report.ranks[0]["adapters"]["steady"] == ["adapter", "4"]
    assert engine.tokens(lora="steady") == good.tokens
