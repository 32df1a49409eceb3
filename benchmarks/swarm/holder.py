"""What the ends of every system share: the model, the common start and the independent hash."""

import hashlib
import time

import torch

from weightwire.cli.bench.models import Model

SHAPE = "dense"


class Holder:
    def allocate(self, nbytes, step):
        """Readers stay at step 0, so that every word of theirs differs from the source's."""
        self.model = Model(SHAPE, nbytes)
        for _ in range(step):
            self.model.advance()
        self.tensors = self.model.tensors
        return self.model.nbytes

    def move_at(self, start):
        """All processes of a machine share the monotonic clock."""
        time.sleep(max(start - time.monotonic(), 0))
        began, used = time.monotonic(), time.process_time()
        self.move()
        return {
            "began": began,
            "ended": time.monotonic(),
            "cpu_seconds": time.process_time() - used,
            **self.details(),
        }

    def move(self):
        raise NotImplementedError

    def details(self):
        return {}

    def sha256(self):
        digest = hashlib.sha256()
        for tensor in self.tensors.values():
            digest.update(tensor.view(torch.uint8).numpy())
        return digest.hexdigest()
