"""One rank's view of a job. Nothing here communicates, so torch's fake backend stands for it."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as mesh_of
from torch.testing._internal.distributed.fake_pg import FakeStore

import weightwire as ww
from tests.support.sharding import assert_holds, indexed, part
from weightwire.memory.dtensors import shards_of
from weightwire.memory.jobs import run_of_job


@pytest.fixture
def join():
    def join(rank, world_size, store=None):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group(
            "fake", rank=rank, world_size=world_size, store=store or FakeStore()
        )

    yield join
    dist.destroy_process_group()


@pytest.mark.parametrize("rank", range(6))
def test_boxes_are_where_torch_puts_them(join, rank):
    join(rank, 6)
    mesh, choices = mesh_of("cpu", (2, 3)), [Shard(0), Shard(1), Replicate()]
    for shape in [(12, 6), (5, 7), (2, 1), (0, 3)]:
        whole = indexed({"w": shape})
        for placements in itertools.product(choices, repeat=2):
            dtensor = distribute_tensor(whole["w"], mesh, placements, src_data_rank=None)
            shards = shards_of("w", dtensor)
            assert_holds({"w": shards}, whole)
            assert sum(shard.tensor.numel() for shard in shards) == dtensor.to_local().numel()


def test_what_a_rank_cannot_publish_is_refused(join, connect, model):
    join(1, 2)
    mesh = mesh_of("cpu", (2,))
    with pytest.raises(ww.InvalidInput, match=r"'w' .* redistribute"):
        connect().publish(model, "1", {"w": DTensor.from_local(torch.ones(3), mesh, [Partial()])})
    with pytest.raises(ww.InvalidInput, match="job of 2 ranks: pass `rank`"):
        connect().publish(model, "1", {"w": part(torch.ones(4), (0, 2, 1))})


def test_a_state_dict_of_copies_is_refused_as_a_destination(join, connect, model):
    join(0, 2)
    connect().publish(model, "1", {"weight": torch.ones(4, 4)})
    module = nn.Linear(4, 4, bias=False)
    local = DTensor.from_local(torch.zeros(2, 4), mesh_of("cpu", (2,)), [Shard(0)])
    module.weight = nn.Parameter(local)
    connect().pull(model, "1", module)
    assert module.weight.to_local().all()
    module.register_state_dict_post_hook(lambda _, state, *rest: state.update(weight=local.clone()))
    with pytest.raises(ww.InvalidInput, match="copies of 'weight'"):
        connect().pull(model, "1", module)


def test_ranks_agree_on_a_run_that_is_new_for_each_start(join, monkeypatch):
    def run(rank, store, nodes=1, restarts=0):
        monkeypatch.setenv("GROUP_WORLD_SIZE", str(nodes))
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(restarts))
        join(rank, 2, store)
        return run_of_job()

    store = dist.HashStore()
    assert run(1, store) == run(0, store) != run(0, dist.HashStore())
    assert run(0, store) != run(0, store, restarts=1) == run(1, store, restarts=1)
    assert run(0, store, nodes=2, restarts=1) == run(1, store, nodes=2, restarts=0)
