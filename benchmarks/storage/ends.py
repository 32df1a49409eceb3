"""weightwire's processes, which use only its public API."""

from benchmarks.storage.destination import Destination
from benchmarks.swarm.ends import Coordinator
from weightwire import Shard, connect

__all__ = ["Coordinator", "Replica"]


class Replica(Destination):
    def connect(self, server, settings):
        self._client = connect(server, **settings)

    def allocate(self, checkpoint, uri, rank=0, ranks=1):
        nbytes = super().allocate(checkpoint, uri, rank, ranks)
        self._into = self.tensors
        if ranks > 1:
            self._into = {
                name: Shard(self.tensors[name], [side.start for side in box], self.shapes[name])
                for name, box in self.boxes.items()
            }
        return nbytes

    def warm_up(self):
        self.move()
        self._holding.release()

    def move(self):
        self._holding = self._client.load(self.uri, into=self._into)

    def details(self):
        report = self._holding.report
        return {
            "sources": [
                {"name": source.name, "nbytes": source.nbytes, "transport": source.transport}
                for source in report.sources
            ],
            "fallbacks": list(report.fallbacks),
            "stages": dict(report.stages),
            "wire_bytes": report.wire_bytes,
        }
