"""Where a new replica gets its files and weights, and what it does when that fails."""

import os
import re
import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.integrations.engines.support import models, servers
from tests.integrations.engines.support.download import SMOLLM2, smollm2
from tests.integrations.engines.support.sites import (
    assert_runs,
    load_lines,
    loads,
    offering,
    sources,
    status,
    update,
)
from tests.integrations.engines.support.trainers import doomed
from tests.support import stores
from tests.support.waiting import eventually, free_port

NOBODY = "127.0.0.1:9"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def answer():
    tokenizer = AutoTokenizer.from_pretrained(smollm2())
    model = AutoModelForCausalLM.from_pretrained(smollm2(), dtype=torch.float32)
    inputs = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=models.NEW_TOKENS, do_sample=False)
    text = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert "Paris" in text
    return text


def start_smollm2(site, env=None):
    return site.start(SMOLLM2, tokenizer=True, env=env)


def chat(engine):
    body = {"model": SMOLLM2, "messages": QUESTION, "temperature": 0}
    reply = engine.require("/v1/chat/completions", body | {"max_tokens": models.NEW_TOKENS})
    return reply["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def first(site, answer):
    engine = offering(start_smollm2(site))
    assert chat(engine) == answer
    return engine


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"RIG_START_METHOD": "spawn"}, id="offline", marks=pytest.mark.quick),
        pytest.param({"HF_HUB_OFFLINE": None, "HF_ENDPOINT": f"http://{NOBODY}"}, id="hub down"),
    ],
)
def test_smollm2_starts_from_a_peer_with_no_disk_and_no_hub(
    site, first, answer, tmp_path, variables
):
    homes = {"HF_HOME": tmp_path / "hf", "WEIGHTWIRE_CACHE_DIR": tmp_path / "weightwire"}
    unset = dict.fromkeys(("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE"))
    second = start_smollm2(site, homes | unset | variables).ready()
    assert chat(second) == answer
    assert [each["id"] for each in second.get("/v1/models")[1]["data"]] == [SMOLLM2]
    assert sources(second) == {first.name}
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"config.json", "tokenizer.json"} <= {path.name for path in files}
    assert not [path for path in files if path.suffix == ".safetensors"]
    assert sum(path.stat().st_size for path in files) < 20 << 20
    (line,) = load_lines(second)
    assert re.search(rf"in [\d.]+ s, read at [\d.]+ \wi?B/s from {first.name} at ", line), line


@pytest.mark.parametrize("head", ["equal", "different"])
def test_a_tied_model_whose_checkpoint_has_a_head_too(site, tmp_path, head):
    """The replica has only the config on its disk, so the engine cannot see that head."""
    weights = site.weights("llama-tied")
    tensors = {name: tensor.clone() for name, tensor in weights.tensors.items()}
    embeddings = tensors["model.embed_tokens.weight"]
    tensors["lm_head.weight"] = embeddings.clone() if head == "equal" else embeddings.roll(1, 0)
    save_file(tensors, weights.folder / "model.safetensors", {"format": "pt"})
    shutil.copy(weights.folder / "config.json", tmp_path)
    site.client.load(weights.folder)
    extra = ("--model-loader-extra-config", f'{{"checkpoint": "{weights.folder}"}}')
    engine = site.start(tmp_path, flags=extra)
    if head == "different":  # The engines do not agree on what this means.
        weights.tokens = servers.start(site.kind, weights.folder).ready().tokens()
    assert engine.ready().tokens() == weights.tokens
    assert sources(engine) == {"trainer"}
    if head == "equal":
        new = site.weights("llama-tied")
        tensors = new.tensors
        site.publish(new, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})
        update(engine, new)
        assert_runs(engine, new)
        update(engine, headless := site.published("llama-tied"))
        assert_runs(engine, headless)


def test_the_source_dies_in_mid_load(site):
    weights = site.weights("llama")
    with doomed(site) as source:
        source.call("load", str(weights.folder))
        engine = site.start(weights).ready()
        assert eventually(source.process.poll) == -signal.SIGKILL
    assert engine.tokens() == weights.tokens
    assert "storage" in sources(engine)
    (line,) = load_lines(engine)
    assert "doomed" in line


def test_the_coordinator_is_down(site):
    weights = site.weights("llama")
    engine = site.start(weights, env={"WEIGHTWIRE_SERVER": NOBODY}).ready()
    assert engine.tokens() == weights.tokens
    assert sources(engine) == {"storage"}
    (line,) = load_lines(engine)
    assert NOBODY in line


def test_replicas_find_each_other_with_no_coordinator(site, answer):
    """As in the example, where each is among its own peers, and the first finds nobody."""
    ports = free_port(), free_port()
    peers = ",".join(f"127.0.0.1:{port}" for port in ports)
    env = {"WEIGHTWIRE_SERVER": NOBODY, "WEIGHTWIRE_PEERS": peers, "WEIGHTWIRE_TOKEN": "secret"}
    one, two = (
        offering(start_smollm2(site, env | {"WEIGHTWIRE_PORT": str(port)})) for port in ports
    )
    assert (sources(one), sources(two)) == ({"storage"}, {one.name})
    assert chat(two) == answer


def test_a_checkpoint_without_safetensors_is_left_to_the_engine(site):
    weights = site.weights("llama")
    torch.save(weights.tensors, weights.folder / "pytorch_model.bin")
    (weights.folder / "model.safetensors").unlink()
    engine = site.start(weights).ready()
    assert engine.tokens() == weights.tokens
    assert (loads(engine)[0]["form"], status(engine).version) == ("the engine's own loader", None)
    (line,) = load_lines(engine)
    assert re.search("the engine's own loader.*passed over.*safetensors", line), line
    update(engine, new := site.published("llama"))
    assert_runs(engine, new)


def test_a_model_in_a_bucket(site):
    weights = site.weights("llama")
    with stores.minio() as store:
        uri = store.put(weights.folder)
        first = offering(site.start(uri, env=store.env))
        second = site.start(uri, env=store.env).ready()
    assert first.tokens() == second.tokens() == weights.tokens
    assert (sources(first), sources(second)) == ({"storage"}, {first.name})
    assert not list((site.folder / second.name).rglob("*.safetensors"))


@pytest.mark.only("vllm")
def test_vllm_as_a_library(site):
    weights = site.weights("llama")
    site.client.load(weights.folder)
    script = f"""
from vllm import LLM, SamplingParams
engine = LLM(
    {str(weights.folder)!r}, load_format="weightwire", dtype="float32", skip_tokenizer_init=True,
    enforce_eager=True, kernel_config={{"enable_jit_warmup": False}},
    kv_cache_memory_bytes=64 << 20, max_model_len=256,
)
greedy = SamplingParams(temperature=0, max_tokens={models.NEW_TOKENS}, ignore_eos=True)
(answer,) = engine.generate([{{"prompt_token_ids": {models.PROMPTS[0]}}}], greedy)
print(list(answer.outputs[0].token_ids))
"""
    variables = os.environ | servers.ENVIRONMENT | {"WEIGHTWIRE_SERVER": site.server}
    printed = subprocess.run(
        [servers.ROOT / ".venv-vllm/bin/python", "-c", script],
        env={name: value for name, value in variables.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ).stdout
    assert re.search("weightwire: rank .* from trainer at ", printed), printed
    assert str(weights.tokens[0]) in printed
