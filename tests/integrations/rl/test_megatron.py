from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import weightwire as ww
from tests.support import megatron_ranks
from tests.support.megatron_ranks import VOCABULARY
from tests.support.ranks import Job
from tests.support.tiny_models import assert_same, blank, loaded, saved
from weightwire.integrations import megatron, transformers

# These experts insist on the flag `bf16`. With no Float16Module, the model stays in float32.
GROUPED = {"moe_grouped_gemm": True, "bf16": True, "attention_softmax_in_fp32": False}
UNEVEN = {"num_layers_in_first_pipeline_stage": 1}
CASES = {
    "replicas": ("llama", {"tp": 2}, {"wrapped": True}),
    "more-ranks-than-kv-heads": ("llama-biased", {"tp": 4}, {}),
    "tied-across-stages": ("qwen2", {"tp": 2, "pp": 2}, {}),
    "tied-on-one-stage": ("llama-tied", {"tp": 4}, {}),
    "uneven-stages": ("qwen3", {"pp": 2}, UNEVEN),
    "virtual-stages": ("llama-tied", {"tp": 2, "pp": 2, "vp": 2}, {}),
    "split-experts": ("qwen3-moe", {"tp": 2, "ep": 2}, {}),
    "whole-experts-and-a-shared-one": ("qwen2-moe", {"tp": 2, "ep": 4, "etp": 1}, {}),
    "experts-on-stages": ("qwen3-moe", {"pp": 2, "ep": 2}, {}),
    "grouped-experts": ("qwen3-moe", {"tp": 2, "ep": 2}, GROUPED),
    "a-users-mapping": ("mixtral", {"tp": 2, "ep": 2}, {}),
}


@pytest.fixture(scope="module")
def job(server):
    with closing(Job(server)) as ranks:
        yield ranks


@pytest.fixture
def alone(job, tmp_path):
    """Builds a model with no parallelism, on the rank that is this process."""

    def build(family, **changes):
        job.run(megatron_ranks.build_alone, saved(family, tmp_path), **changes)
        return megatron_ranks.last_built.pop()

    return build


@pytest.mark.parametrize(("family", "layout", "changes"), CASES.values(), ids=CASES)
def test_a_trainer_loads_a_checkpoint_and_syncs_a_whole_model(
    family, layout, changes, job, tmp_path, connect, model
):
    folder = saved(family, tmp_path)
    names = job.run(megatron_ranks.load_and_publish, folder, model, layout, **changes)
    assert set().union(*names) == set(load_file(tmp_path / "model.safetensors"))
    replica = blank(folder)
    connect().pull(model, "v1", into=transformers.shards(replica), serve=False)
    assert_same(replica, loaded(folder))
    job.run(megatron_ranks.release)


@pytest.mark.parametrize(
    ("family", "source", "destination", "changes"),
    [
        ("qwen2", {"tp": 4}, {"tp": 2, "pp": 2}, {"padded": 1024}),
        ("qwen3-moe", {"ep": 2, "pp": 2}, {"tp": 4, "ep": 4, "etp": 1}, GROUPED),
    ],
)
def test_one_layout_syncs_another(family, source, destination, changes, job, tmp_path, model):
    folder = saved(family, tmp_path)
    job.run(megatron_ranks.load_and_publish, folder, model, source)
    job.run(megatron_ranks.pull, folder, model, destination, **changes)
    job.run(megatron_ranks.release)


def places(views):
    return {
        name: [(shard.tensor.data_ptr(), shard.offset, shard.shape) for shard in shards]
        for name, shards in views.items()
    }


def test_a_parameter_with_no_mapping_is_refused_until_it_has_one(alone):
    gpt = alone("llama")
    gpt.decoder.layers[2].gain = nn.Parameter(torch.ones(6))
    with pytest.raises(ww.InvalidInput, match=r"no checkpoint name for 'decoder\.layers\.2\.gain'"):
        megatron.shards(gpt)

    def added(entry):
        views = megatron.shards(gpt, mapping={"decoder.layers.*.gain": entry})
        return {name: shards[0].shape for name, shards in views.items() if "gain" in name}

    assert added(None) == {}
    assert added("h.*.gain") == {"h.2.gain": (6,)}
    assert added(megatron.split("gain.*.a", "gain.*.b", dim=0)) == {
        "gain.2.a": (3,),
        "gain.2.b": (3,),
    }
    assert added(lambda part: {"h.*.gain": part.tensor.view(2, 3).T}) == {"h.2.gain": (3, 2)}
    for entry, message in [
        (lambda part: {"gain": part.tensor + 1}, "must give views"),
        (lambda part: part.tensor, "must give views"),
        (lambda part: {}, "must give views"),
        ("h.*.*.gain", r"has more \* than"),
        (megatron.split("a", "b", "c", "d", dim=0), "does not split into 4"),
        (3, "give a name"),
    ]:
        with pytest.raises(ww.InvalidInput, match=message):
            added(entry)


def test_a_mapping_may_not_give_two_tensors_one_name(alone):
    mapping = {"decoder.layers.*.input_layernorm.weight": "model.input_layernorm.weight"}
    with pytest.raises(ww.InvalidInput, match=r"layers\.0\..* and .*layers\.1\..* both"):
        megatron.shards(alone("llama"), mapping=mapping)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_interleaved": True}, "linear_qkv.weight.*rotary_interleaved"),
        ({"attention_output_gate": True}, "linear_qkv.weight.*output gate"),
        ({"gated_linear_unit": False}, "linear_fc1.weight.*no gate"),
        ({"normalization": "LayerNorm"}, "no checkpoint name for .*input_layernorm.bias"),
    ],
)
def test_another_architecture_is_refused_by_name(changes, message, alone):
    with pytest.raises(ww.InvalidInput, match=message):
        megatron.shards(alone("llama", **changes))


def test_norms_that_are_stored_less_one_are_refused(alone):
    gpt = alone("llama")
    gpt.config.layernorm_zero_centered_gamma = True  # Only Transformer Engine can build them.
    with pytest.raises(ww.InvalidInput, match=r"input_layernorm\.weight.*zero_centered_gamma"):
        megatron.shards(gpt)


def test_misuse_names_the_way_out(alone):
    gpt = alone("llama")
    with pytest.raises(ww.InvalidInput, match="vocab_size=2000 does not fit"):
        megatron.shards(gpt, vocab_size=2000)
    with pytest.raises(ww.InvalidInput, match=r"with \* for each number"):
        megatron.shards(gpt, mapping={"decoder.layers.0.gain": None})
    with pytest.raises(ww.InvalidInput, match="A Linear is not a megatron-core GPTModel"):
        megatron.shards(nn.Linear(2, 2))
    with pytest.raises(ww.InvalidInput, match="is empty"):
        megatron.shards([])


def test_a_half_precision_wrapper_keeps_the_routers_bias_in_float32(alone):
    from megatron.core.transformer.module import Float16Module

    changes = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    gpt = alone("qwen3-moe", bf16=True, **changes)
    views = megatron.shards(Float16Module(gpt.config, gpt), vocab_size=VOCABULARY)
    wide = {name for name, shards in views.items() if shards[0].tensor.dtype == torch.float32}
    assert wide == {f"model.layers.{n}.mlp.gate.e_score_correction_bias" for n in (0, 2, 3)}


def test_transformer_engines_names_give_the_same_views(alone):
    """That library needs a GPU, so this moves a model's parameters to where it keeps them."""
    gpt = alone("qwen3-moe")
    before = places(megatron.shards(gpt))
    for layer in gpt.decoder.layers:
        layer.self_attention.linear_qkv.layer_norm_weight = layer.input_layernorm.weight
        del layer.input_layernorm
        if not hasattr(layer.mlp, "experts"):
            layer.mlp.linear_fc1.layer_norm_weight = layer.pre_mlp_layernorm.weight
            del layer.pre_mlp_layernorm
            continue
        experts = layer.mlp.experts
        for name in ("linear_fc1", "linear_fc2"):
            weights = [getattr(expert, name).weight for expert in experts.local_experts]
            setattr(
                experts, name, nn.ParameterDict({f"weight{n}": w for n, w in enumerate(weights)})
            )
        del experts.local_experts
    assert places(megatron.shards(gpt)) == before
