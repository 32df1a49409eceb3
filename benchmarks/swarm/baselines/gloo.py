"""One rank of gloo's broadcast, given the model as one flat buffer at no cost."""

import datetime

import torch
import torch.distributed as dist

from benchmarks.swarm.holder import Holder

# Asynchronous pieces let a rank pass one on while it receives the next. With these, the
# root's link never idles.
_PIECE_BYTES = 1 << 20
_THREADS = 8
_PATIENCE = datetime.timedelta(hours=1)


class Rank(Holder):
    def flatten(self):
        flat = torch.cat([tensor.view(torch.uint8).view(-1) for tensor in self.tensors.values()])
        self.model, self.tensors = None, {"flat": flat}
        self._pieces = flat.split(_PIECE_BYTES)

    def join(self, path, address, rank, ranks):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
        options._threads, options._timeout = _THREADS, _PATIENCE
        self._group = dist.ProcessGroupGloo(dist.FileStore(path, ranks), rank, ranks, options)
        self._group.broadcast(torch.zeros(256), 0).wait()

    def move(self):
        for work in [self._group.broadcast(piece, 0) for piece in self._pieces]:
            work.wait()
