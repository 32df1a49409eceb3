import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import weightwire as ww
from tests.support.tiny_models import assert_same, blank, generated, loaded, logits, on_meta, saved
from weightwire.integrations.transformers import materialize, shards
from weightwire.integrations.transformers.outline import Piece, outline

FAMILIES = ["llama", "llama-tied", "qwen2-moe", "qwen3-moe", "mixtral", "gemma3", "gpt2"]


def rewrite(folder, change):
    path = f"{folder}/model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, {"format": "pt"})


@pytest.mark.parametrize("family", FAMILIES)
def test_shards_are_the_checkpoints_tensors_in_the_models_memory(family, tmp_path):
    built = generated(family)
    built.save_pretrained(tmp_path)
    on_disk = load_file(tmp_path / "model.safetensors")
    for source in (built, loaded(tmp_path)):
        views = shards(source)
        tied = {"lm_head.weight"} if source.config.tie_word_embeddings else set()
        assert set(views) == set(on_disk) | tied
        assert all(torch.equal(views[name], tensor) for name, tensor in on_disk.items())
        memory = {tensor.untyped_storage().data_ptr() for tensor in source.state_dict().values()}
        assert {view.untyped_storage().data_ptr() for view in views.values()} == memory


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cold_start_from_meta_is_exact(family, tmp_path, connect):
    folder, client = saved(family, tmp_path), connect()
    replica = blank(folder)
    client.load(folder, into=shards(replica, matching=client.resolve(folder)))
    assert_same(replica, expected := loaded(folder))
    assert (replica.lm_head.weight is replica.get_input_embeddings().weight) == (
        expected.config.tie_word_embeddings
    )
    torch.testing.assert_close(
        dict(replica.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0
    )


def test_a_cold_start_keeps_in_float32_what_from_pretrained_does(tmp_path, connect):
    saved("glm4-moe", tmp_path / "wide")
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path / "wide", dtype=torch.bfloat16)
    narrow.save_pretrained(folder := tmp_path / "narrow")
    replica = blank(folder)
    connect().load(folder, into=shards(replica))
    assert {t.dtype for t in replica.state_dict().values()} == {torch.bfloat16, torch.float32}
    assert_same(replica, loaded(folder))


def test_a_cold_start_works_in_inference_mode(tmp_path, connect):
    folder = saved("llama-tied", tmp_path)
    with torch.inference_mode():
        replica = materialize(on_meta(folder))
        connect().load(folder, into=shards(replica))
        assert_same(replica, loaded(folder))


@pytest.mark.parametrize("family", ["llama-tied", "qwen3-moe"])
def test_versions_a_b_a_each_equal_a_cold_load(family, tmp_path, connect, model):
    trainer, worker = connect(), connect()
    for seed, version in enumerate("ab"):
        saved(family, tmp_path / version, seed)
        trainer.publish(model, version, shards(generated(family, seed)))
    replica = blank(tmp_path / "a")
    views = shards(replica)
    for version in "aba":
        report = worker.pull(model, version, into=views).report
        assert_same(replica, loaded(tmp_path / version))
        assert report.wire_bytes == sum(parameter.nbytes for parameter in replica.parameters())


def test_wrappers_change_neither_names_nor_memory():
    source = generated("qwen3-moe")
    before = shards(source)
    layers = source.model.layers
    layers[0], layers[2] = checkpoint_wrapper(layers[0]), torch.compile(layers[2], backend="eager")
    after = shards(torch.compile(nn.DataParallel(source), backend="eager"))
    assert {name: view.data_ptr() for name, view in after.items()} == {
        name: view.data_ptr() for name, view in before.items()
    }


def test_matching_follows_a_checkpoint_with_fused_experts(tmp_path, connect):
    generated("qwen3-moe").save_pretrained(tmp_path, save_original_format=False)
    client, replica = connect(), blank(tmp_path)
    with pytest.raises(ww.LayoutMismatch, match=r"the version lacks .*experts\.0\."):
        client.load(tmp_path, into=shards(replica))
    client.load(tmp_path, into=shards(replica, matching=client.resolve(tmp_path)))
    assert_same(replica, loaded(tmp_path))


def test_matching_follows_a_checkpoint_of_the_base_model(tmp_path, connect):
    generated("gpt2").transformer.save_pretrained(tmp_path)
    client, replica = connect(), blank(tmp_path)
    client.load(tmp_path, into=shards(replica, matching=client.resolve(tmp_path)))
    assert_same(replica, loaded(tmp_path))


def test_matching_passes_over_buffers_that_models_now_compute(tmp_path, connect):
    folder, client = saved("llama", tmp_path), connect()
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    rewrite(folder, lambda tensors: tensors | old)
    replica = blank(folder)
    client.load(folder, into=shards(replica, matching=client.resolve(folder)))
    assert_same(replica, loaded(folder))


def test_matching_refuses_a_model_with_too_few_layers(tmp_path, connect):
    folder = saved("llama", tmp_path)
    with pytest.raises(ww.LayoutMismatch, match=r"no place for 'model\.layers\.3\."):
        shards(blank(folder, num_hidden_layers=3), matching=connect().resolve(folder))


def test_a_missing_expert_is_refused_by_name(tmp_path, connect):
    folder, name = saved("qwen3-moe", tmp_path), "model.layers.2.mlp.experts.3.up_proj.weight"
    rewrite(folder, lambda tensors: {n: t for n, t in tensors.items() if n != name})
    replica = blank(folder)
    with pytest.raises(ww.LayoutMismatch, match=name):
        connect().load(folder, into=shards(replica))
    assert all(parameter.isnan().all() for parameter in replica.parameters())


def test_a_conversion_that_no_view_can_stand_for_is_refused():
    from transformers.core_model_loading import PermuteForRope, WeightConverter

    source = generated("llama")
    source._weight_conversions = [WeightConverter("wq.weight", "q_proj.weight", [PermuteForRope()])]
    with pytest.raises(
        ww.InvalidInput, match=r"layers\.0\.self_attn\.q_proj\.weight' is not a view"
    ):
        shards(source)


def test_a_buffer_that_nothing_would_set_is_refused(tmp_path):
    replica = on_meta(saved("llama", tmp_path))
    replica.model.register_buffer("scale", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(ww.InvalidInput, match=r"No checkpoint has 'model\.scale'"):
        materialize(replica)


def test_misuse_names_the_way_out(tmp_path):
    folder = saved("llama", tmp_path)
    with pytest.raises(ww.InvalidInput, match=r"meta device: call materialize"):
        shards(on_meta(folder))
    with pytest.raises(ww.InvalidInput, match="A Linear is not a transformers model"):
        shards(nn.Linear(2, 2))
    with pytest.raises(ww.InvalidInput, match="pass the result of `resolve`"):
        shards(loaded(folder), matching=folder)
    before = logits(source := loaded(folder))
    with pytest.raises(ww.InvalidInput, match="already has memory"):
        materialize(source)
    assert torch.equal(logits(source), before)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.chunk(4, dim=1),
        lambda x: torch.split(x, [1, 3], dim=-1),
        lambda x: [part.squeeze(0) for part in torch.chunk(x, 3)],
        lambda x: [part.squeeze() for part in torch.chunk(x, 3)],
        lambda x: x.transpose(1, -1).contiguous().unbind(1),
        lambda x: [torch.cat(x.split(2, 1)[::-1], dim=1)],
        lambda x: [torch.stack(x.unbind(0), dim=-1)],
    ],
)
def test_an_outline_moves_its_boxes_as_torch_moves_values(convert):
    whole = torch.arange(60.0).view(3, 5, 4)
    pieces = [Piece("w", whole[1:, :2], (1, 0, 0)), Piece("w", whole[:2, 3:, 1:], (0, 3, 1))]

    def painted(made):
        canvas = torch.full(made.shape, -1.0)
        for _, view, offset in made.pieces:
            canvas[tuple(slice(at, at + n) for at, n in zip(offset, view.shape, strict=True))] = (
                view
            )
        return canvas

    start = outline(whole.shape, ("w",), pieces)
    for made, expected in zip(convert(start), convert(painted(start)), strict=True):
        assert torch.equal(painted(made), expected)
