"""weightwire's processes, which use only its public API."""

import os

import torch

import weightwire as ww
from benchmarks.swarm.holder import Holder
from weightwire import connect, serve  # Imported here, so that the forks share them.

_MODEL, _WARM_UP = "swarm", "warm-up"


class Coordinator:
    def serve(self, address, token):
        self._coordinator = serve(f"{address}:8001", token=token, store="memory://")
        return self._coordinator.address


class Peer(Holder):
    def connect(self, server, token, name, address, rack, version):
        if rack is not None:
            os.environ["WEIGHTWIRE_TOPOLOGY"] = f"rack={rack}"
        self._client = connect(server, token=token, name=name, host=address, transport="tcp")
        self._version = version

    def publish(self):
        self._client.publish(_WARM_UP, self._version, {"w": torch.ones(256)})
        self._client.publish(_MODEL, self._version, self.tensors)

    def warm_up(self):
        self._client.pull(_WARM_UP, self._version, {"w": torch.zeros(256)}).release()

    def move(self):
        self._holding = self._client.pull(_MODEL, self._version, self.tensors)

    def details(self):
        report = self._holding.report
        if report.wire_bytes < report.nbytes:
            raise ww.TransferFailed(f"The pull did not move the whole model: {report}")
        return {
            "sources": [
                {"address": source.address, "nbytes": source.nbytes, "transport": source.transport}
                for source in report.sources
            ],
            "fallbacks": list(report.fallbacks),
            "stages": dict(report.stages),
            "wire_bytes": report.wire_bytes,
        }
