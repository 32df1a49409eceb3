"""The reader of `slices`. Its holder is the `pull` suite's sender."""

import time

from weightwire.cli.bench.common import MODEL_NAME, as_shards, connect, require_step
from weightwire.cli.bench.models import Model, chunk
from weightwire.cli.bench.sync.slices import AXES
from weightwire.cli.bench.sync.steps import TRANSPORTS


class Reader:
    def build(self, server: str, shape: str, nbytes: int) -> dict[str, int]:
        def half(axis: str) -> Model:
            return Model(shape, nbytes, lambda _, size: chunk(size, AXES.index(axis), 1, 2))

        self._clients = {transport: connect(server, transport) for transport in TRANSPORTS}
        self._first = {axis: half(axis) for axis in AXES}
        self._models = {axis: half(axis) for axis in AXES}
        self._shards = {axis: as_shards(model) for axis, model in self._models.items()}
        columns = self._models["columns"]
        run = next(iter(columns.tensors.values()))[0]
        return {"nbytes": columns.nbytes, "run_bytes": run.nbytes}

    def pull_and_compare(
        self, transport: str, axis: str, step: int
    ) -> tuple[float, dict[str, float]]:
        client, began = self._clients[transport], time.perf_counter()
        with client.pull(MODEL_NAME, str(step), into=self._shards[axis]) as holding:
            seconds = time.perf_counter() - began
        require_step(self._models[axis], step, self._first[axis])
        return seconds, dict(holding.report.stages)
