"""Speculative decoding. The rigs lack its kernels, so this looks at weights, not tokens."""

import hashlib

from tests.integrations.engines.support.sites import update


def speculating(site, checkpoint, at):
    if site.kind == "vllm":
        engine = site.start(checkpoint, at=at).ready()
        engine.probe_ranks("load_vllm_draft", str(checkpoint.folder))
        return engine
    flags = [
        *("--speculative-algorithm", "STANDALONE"),
        *("--speculative-draft-model-path", checkpoint.folder),
        *("--speculative-num-steps", 1, "--speculative-eagle-topk", 1),
        *("--speculative-num-draft-tokens", 2),
        *("--speculative-draft-attention-backend", "intel_amx"),  # It refuses torch_native.
    ]
    return site.start(checkpoint, at=at, flags=flags, env={"RIG_DRAFTS": "1"}).ready()


def whose(engine, *candidates):
    """For each of the engine's models, the versions of which it has any tensor."""

    def digests(weights):
        return {hashlib.sha256(tensor.numpy()).hexdigest() for tensor in weights.tensors.values()}

    (models,) = engine.probe_ranks("tensors")
    held = [{digest for _, digest in tensors.values()} for tensors in models]
    return sorted([each.version for each in candidates if digests(each) & has] for has in held)


def test_a_draft_model_never_gets_the_targets_weights(site):
    """As with multi-token prediction, the two have one checkpoint, so every tensor would fit."""
    checkpoint, a, b = site.weights("qwen3"), site.published("qwen3"), site.published("qwen3")
    engine = speculating(site, checkpoint, a)
    assert whose(engine, checkpoint, a, b) == [[checkpoint.version], [a.version]]
    update(engine, b)
    assert whose(engine, checkpoint, a, b) == [[checkpoint.version], [b.version]]
