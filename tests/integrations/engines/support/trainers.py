"""Those who hold weights in processes of their own, so that they can leave or die."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path

import weightwire as ww
from tests.integrations.engines.rigs.common import rig_probe
from weightwire.cli.worker import Worker, call_all


class FsdpRank:
    def join(self, server, store, folder):
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        from tests.support.tiny_models import loaded

        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        self.model, self.whole = loaded(folder), loaded(folder)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh)
        self.client = ww.connect(server, name="fsdp", transport="tcp")  # Deltas need a link.

    def step(self, model, version, folder, share):
        """Trains this share of the values, and publishes. `folder` gets torch's own gather."""
        import torch

        from tests.support.tiny_models import TOKENS
        from weightwire.integrations.transformers import shards

        self.model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        generator = torch.Generator().manual_seed(0)
        for gradient in (parameter.grad.to_local() for parameter in self.model.parameters()):
            gradient *= torch.rand(gradient.shape, generator=generator) < share
        torch.optim.Adam(self.model.parameters(), lr=0.05).step()
        self.model.zero_grad()
        state = {name: tensor.full_tensor() for name, tensor in self.model.state_dict().items()}
        if os.environ["RANK"] == "0":
            self.whole.load_state_dict(state)
            self.whole.save_pretrained(folder)
        self.client.publish(model, version, shards(self.model), delta=True)


@contextmanager
def fsdp_trainer(site, weights, folder):
    """Gives a function that takes a step, and returns the `Weights` that it has published."""

    def step(version, share=1):
        call_all(ranks, "step", weights.model, version, str(folder / version), share)
        return site.saved(weights.model, version, folder / version)

    with ExitStack() as stack:
        variables = [{"RANK": rank, "GLOO_SOCKET_IFNAME": "lo"} for rank in "01"]
        ranks = [stack.enter_context(Worker(f"{__name__}:FsdpRank", env=env)) for env in variables]
        call_all(ranks, "join", site.server, str(folder / "store"), str(weights.folder))
        yield step


class Doomed:
    """It dies in the middle of the first tensors that it serves."""

    def connect(self, server):
        rig_probe.die_while_sending()
        self.client = ww.connect(server, transport="tcp", name="doomed")

    def load(self, folder):
        self.client.load(folder)

    def publish(self, model, version, folder):
        from safetensors.torch import load_file

        self.client.publish(model, version, load_file(Path(folder, "model.safetensors")))


@contextmanager
def doomed(site):
    with Worker(f"{__name__}:Doomed") as worker:
        worker.call("connect", site.server)
        yield worker
