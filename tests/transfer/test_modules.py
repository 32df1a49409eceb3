"""Modules as sources and destinations, judged by their forward pass."""

import pytest
import torch
from torch import nn

import weightwire as ww
from tests.support.devices import DEVICES, passing_tensors_on, torch_device


def llama(seed, tied=True):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        tie_word_embeddings=tied,
    )
    return LlamaForCausalLM(config).eval()


def network(seed):
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))
    net(torch.randn(32, 8))  # So that its buffers matter.
    return net.eval()


def logits(model):
    return model(torch.tensor([[5, 17, 42, 99]])).logits


@pytest.mark.parametrize("device", DEVICES)
def test_a_module_computes_what_its_source_does(connect, model, transport, device):
    original, twin = (network(seed).to(torch_device(device)) for seed in (0, 1))
    inputs = torch.randn(4, 8, device=torch_device(device))
    assert not torch.equal(twin(inputs), original(inputs))
    with passing_tensors_on(device):
        connect().publish(model, "1", original)
        connect(transport=transport).pull(model, "1", twin)
    assert torch.equal(twin(inputs), original(inputs))


def test_a_checkpoint_then_a_peer_give_the_logits_of_an_independent_load(connect, tmp_path):
    from transformers import LlamaForCausalLM

    llama(0).save_pretrained(tmp_path, max_shard_size="20KB")
    expected = logits(LlamaForCausalLM.from_pretrained(tmp_path))
    for seed, way in ((1, "storage"), (2, "local")):
        twin = llama(seed)
        report = connect().load(tmp_path, into=twin).report
        assert [source.transport for source in report.sources] == [way]
        assert torch.equal(logits(twin), expected)


def test_an_untied_head_that_the_checkpoint_lacks_is_refused(connect, tmp_path):
    llama(0).save_pretrained(tmp_path)
    with pytest.raises(ww.LayoutMismatch, match=r"the version lacks 'lm_head\.weight'"):
        connect().load(tmp_path, into=llama(1, tied=False))


def test_a_module_must_want_everything_where_a_mapping_need_not(connect, model):
    client, part = connect(), network(1)[:1]
    client.publish(model, "1", network(0))
    with pytest.raises(ww.LayoutMismatch, match=r"the module lacks '1\.weight', .* and 4 more"):
        client.pull(model, "1", part)
    client.pull(model, "1", part.state_dict())
    assert torch.equal(part[0].weight, network(0)[0].weight)


def test_wrappers_do_not_show_in_names(connect, model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    client, original, twin = connect(), network(0), network(1)
    original[0] = torch.compile(original[0])
    original[2] = checkpoint_wrapper(original[2])
    client.publish(model, "1", torch.compile(nn.DataParallel(original)))
    client.pull(model, "1", twin)
    assert torch.equal(twin(torch.ones(2, 8)), network(0)(torch.ones(2, 8)))


def test_a_state_dict_of_copies_is_not_a_destination(connect, model):
    client, twin = connect(), network(1)
    client.publish(model, "1", network(0))
    twin.register_state_dict_post_hook(
        lambda _, state, *rest: state.update({"0.bias": state["0.bias"].clone()})
    )
    with pytest.raises(ww.InvalidInput, match=r"copies of '0\.bias'"):
        client.pull(model, "1", twin)
