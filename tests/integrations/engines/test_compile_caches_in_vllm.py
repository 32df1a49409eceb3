"""SGLang compiles on a CPU only with AMX, which needs kernels that the rig lacks."""

import shutil

import pytest

from tests.integrations.engines.support.sites import status
from tests.integrations.engines.test_compile_caches import folders_of_host
from tests.support.waiting import eventually


@pytest.mark.only("vllm")
def test_the_second_replica_compiles_nothing(site, tmp_path):
    def started(host):
        env = folders_of_host(tmp_path / host) | {
            "WEIGHTWIRE_COMPILE_CACHES": "true",
            "TORCHDYNAMO_DISABLE": None,
            "VLLM_CACHE_ROOT": root,
            "VLLM_RPC_BASE_PATH": "/tmp",  # A socket's path may have only 107 characters.
        }
        engine = site.start(weights, flags=["--no-enforce-eager"], env=env).ready(600)
        assert engine.tokens() == weights.tokens
        return engine

    def caches(engine):
        return status(engine).ranks[0]["compile_caches"]

    weights, root = site.weights("llama"), tmp_path / "vllm"
    first = started("a")
    eventually(lambda: caches(first)["caches"]["torch"]["published"], 60)
    assert caches(first)["misses"] > 0
    # Another host has the path, but not the files. On a CPU, vLLM may have written none.
    shutil.rmtree(root / "torch_compile_cache", ignore_errors=True)
    warm = caches(started("b"))
    assert warm["caches"]["torch"]["received"] > 0
    assert warm["hits"] + warm["vllm_hits"] > 0
    assert (warm["misses"], warm["vllm_misses"]) == (0, 0)
