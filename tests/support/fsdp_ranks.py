"""What each rank of an FSDP2 job does in the tests."""

from contextlib import ExitStack
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.support.tiny_models import TOKENS, loaded, logits, on_meta, spoiled
from weightwire.integrations.transformers import materialize, shards

_held = ExitStack()


def _mesh(**sizes):
    return _mesh_in(dist.group.WORLD, **sizes)


@cache
def _mesh_in(world, **sizes):
    """For each `world`, because a job that failed starts again with another."""
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _split_layers(model, mesh):
    for layer in model.model.layers:
        plan = {f"self_attn.{x}_proj": ColwiseParallel() for x in "qkv"}
        plan["self_attn.o_proj"] = RowwiseParallel()
        if hasattr(layer.mlp, "gate_proj"):
            plan |= {f"mlp.{x}_proj": ColwiseParallel() for x in ("gate", "up")}
            plan["mlp.down_proj"] = RowwiseParallel()
        parallelize_module(layer, mesh, plan)


def sharded(model, layout):
    if isinstance(layout, dict):  # As `from_pretrained(distributed_config=layout)` does it.
        config, _, meshes = model.prepare_distribute_model(layout)
        return model.maybe_distribute_model(model, config, meshes)
    how = {"mesh": _mesh(dp=4)}
    if layout == "hsdp":
        how = {"mesh": _mesh(replicas=2, dp=2)}
    elif layout in ("fsdp+tp", "drifting"):
        how = {"mesh": _mesh(dp=2, tp=2)["dp"]}
        _split_layers(model, _mesh(dp=2, tp=2)["tp"])
    elif layout == "columns":
        how["shard_placement_fn"] = lambda weight: Shard(1) if weight.ndim > 1 else None
    elif layout == "checkpointed":
        for number, layer in enumerate(model.model.layers):
            model.model.layers[number] = checkpoint_wrapper(layer)
    for layer in model.model.layers:
        fully_shard(layer, **how)
    return fully_shard(model, **how)


def _gathered(model):
    return {
        name.replace("_checkpoint_wrapped_module.", ""): (
            tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        )
        for name, tensor in model.state_dict().items()
    }


def _assert_is(model, folder):
    expected = loaded(folder)
    # Tensor parallelism adds in another order. The weights are then compared exactly.
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=1e-3)
    torch.testing.assert_close(_gathered(model), expected.state_dict(), rtol=0, atol=0)


def _step(model, layout):
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    for name, parameter in model.named_parameters():
        # Each tensor-parallel rank has applied these to its own heads only.
        if layout == "fsdp+tp" and name.endswith(("q_norm.weight", "k_norm.weight")):
            dist.all_reduce(parameter.grad.to_local(), group=_mesh(dp=2, tp=2).get_group("tp"))
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def train_and_publish(client, folder, trained, model, layout, given="views"):
    """Saves the result in `trained`, by torch's own gather. Gives the smallest shard's size."""
    trainer = sharded(loaded(folder), layout)
    kept = shards(trainer)
    _step(trainer, layout)
    state = _gathered(trainer)
    if dist.get_rank() == 0:
        whole = loaded(folder)
        whole.load_state_dict(state)
        whole.save_pretrained(trained)
    logits(trainer)  # This leaves the root's parameters gathered.
    tensors = shards(trainer) if given == "views" else {"module": trainer, "old views": kept}[given]
    _held.enter_context(client.publish(model, "v1", tensors))
    return min(tensor.to_local().numel() for tensor in trainer.state_dict().values())


def cold_start(client, folder, layout):
    replica = spoiled(materialize(sharded(on_meta(folder), layout)))
    views = shards(replica, matching=client.resolve(folder))
    report = client.load(folder, into=views, serve=False).report
    _assert_is(replica, folder)
    return report.wire_bytes


def pull(client, before, after, model, layout, given="views"):
    replica = sharded(loaded(before), layout)
    logits(replica)  # What this leaves gathered must not outlive the pull.
    client.pull(model, "v1", into=replica if given == "module" else shards(replica), serve=False)
    _assert_is(replica, after)


def release(client):
    _held.close()
