"""SmolLM2, from the real Hub or its mirror: the one test that needs more than loopback."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.commands import COMMAND
from tests.support.loopback import loopback_only

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")  # A mirror may lack one.
FILES = ["*.safetensors", "*.json", "merges.txt"]
DOWNLOAD = """
import sys, huggingface_hub
huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=sys.argv[2:], ignore_patterns="*/*")
"""
LOGITS = """
import sys, torch, transformers
tokens = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("The sky is", return_tensors="pt")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.no_grad():
    torch.save(model(**tokens).logits, sys.argv[2])
"""


def test_a_real_model_from_a_peer_gives_the_same_logits_offline(tmp_path):
    def python(*arguments, **env):
        command = [sys.executable, "-c", *map(str, arguments)]
        return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)

    found = (m for m in MODELS if not python(DOWNLOAD, m, *FILES, HF_HUB_OFFLINE="0").returncode)
    if (model := next(found, None)) is None:
        pytest.skip("needs the Hub, or SmolLM2 in its cache")

    fresh = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "home")}
    choice = [*(f"--include={pattern}" for pattern in FILES), "--exclude=*/*"]
    with loopback_only() as namespace:

        def start(*arguments, **env):
            command = [*namespace.enter, *COMMAND, *arguments]
            return subprocess.Popen(
                command,
                env=os.environ | env,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )

        with start("serve", "--json") as coordinator:
            assert "address" in coordinator.stdout.readline()
            with start("seed", model, *choice) as seed:
                assert any("as tensors and files" in line for line in seed.stdout)
                with start("pull", model, *choice, HF_HUB_OFFLINE="0", **fresh) as pull:
                    told = pull.stdout.read()
                seed.terminate()
            coordinator.terminate()
    assert pull.returncode == 0
    assert "The Hub does not answer" in told
    assert "(local, " in told

    for name, env in (("theirs", {}), ("ours", fresh)):
        assert (done := python(LOGITS, model, tmp_path / name, **env)).returncode == 0, done.stderr
    assert torch.equal(torch.load(tmp_path / "ours"), torch.load(tmp_path / "theirs"))
