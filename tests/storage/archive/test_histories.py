"""Random histories of publishes, skips, restarts and meddling. Every pull must end exact."""

import random

import pytest
import torch

from tests.support.archives import command
from tests.support.layouts import noise
from tests.support.sharding import shards_in
from tests.support.steps import assert_exact, cut, stepped


def first_weights(rows):
    return {
        "wide": noise((rows, 1100), torch.bfloat16),
        "fp32": noise((33, 70)),
        "fp8": noise((5, 31, 9), torch.float8_e4m3fn),
        "count": noise((50,), torch.int64),
    }


class World:
    def __init__(self, seed, connect, root, model):
        self.random, self.connect, self.root, self.model = random.Random(seed), connect, root, model
        self.weights, self.readable, self.held, self.count = first_weights(500), {}, {}, 0
        self.patched = 0
        self.restart_trainers()
        self.readers = [self.new_reader() for _ in range(2)]

    def client(self):
        return self.connect(archive=self.root, transport="tcp")

    def new_reader(self):
        parts = self.random.randint(1, 3)
        return self.client(), (self.random.randint(0, 1), parts, self.random.randrange(parts)), {}

    def restart_trainers(self):
        for version in list(self.held):
            self.release(version)
        self.trainers = [self.client() for _ in range(self.random.randint(1, 3))]
        self.dim, self.run = self.random.randint(0, 1), f"run-{self.count}"

    def restart_reader(self):
        client, layout, into = self.readers.pop(0)
        client.close()
        self.readers.append(self.random.choice([(self.client(), layout, into), self.new_reader()]))

    def release(self, version):
        holdings, is_saved = self.held.pop(version)
        for holding in holdings:
            holding.release()
        if not is_saved:
            del self.readable[version]

    def publish(self):
        self.count += 1
        share = self.random.choice([0, 0.01, 0.01, 0.01, 0.1, 1])
        self.weights = stepped(self.weights, self.count, share)
        if self.random.random() < 0.05:
            self.weights["wide"] = first_weights(400 + self.count)["wide"]
        version, place = str(self.count), {"world_size": len(self.trainers), "run": self.run}
        holdings = [
            trainer.publish(
                self.model,
                version,
                cut(self.weights, self.dim, len(self.trainers), rank),
                rank=rank,
                delta=True,
                **place,
            )
            for rank, trainer in enumerate(self.trainers)
        ]
        is_saved = self.random.random() < 0.8
        for holding in holdings if is_saved else ():
            holding.save()
        self.readable[version], self.held[version] = self.weights, (holdings, is_saved)
        for each in list(self.held):
            if self.random.random() < 0.5:
                self.release(each)

    def prune(self):
        if not self.held and self.readable:
            for each in command(self.root, "prune", "--keep", 2, "--grace", 0)["removed"]:
                del self.readable[each["version"]]

    def pull(self):
        if not self.readable:
            return
        versions = list(self.readable)
        version = versions[-1] if self.random.random() < 0.8 else self.random.choice(versions)
        expected, (client, layout, into) = self.readable[version], self.random.choice(self.readers)
        if not into or into["wide"].global_shape != tuple(expected["wide"].shape):
            into.update(cut(stepped(expected, 0, 1), *layout))
        if self.random.random() < 0.2:
            _, shard = self.random.choice(list(shards_in(into)))
            flat = shard.tensor.view(-1).view(torch.uint8)
            flat[self.random.randrange(len(flat))] ^= 1
        how = self.random.choice([{}, {}, {"serve": False}, {"staged": True}])
        holding = client.pull(self.model, version, into, **how)
        holding.apply() if how.get("staged") else None
        assert_exact(into, expected)
        self.patched += 0 < holding.report.wire_bytes < 0.1 * holding.report.nbytes


@pytest.mark.parametrize("seed", range(3))
def test_histories_end_exact(connect, root, model, seed):
    world = World(seed, connect, root, model)
    rare = [world.restart_trainers, world.restart_reader, world.prune]
    for _ in range(14):
        world.publish()
        for event in world.random.choices([world.pull, *rare], [18, 1, 1, 2], k=3):
            event()
    assert world.patched, "no pull took a delta"
