"""One end of the stock ModelExpress client. It runs under the Python that has `modelexpress`."""

import dataclasses
import os

from modelexpress.nixl_transfer import NixlTransferManager
from modelexpress.types import TensorDescriptor

from benchmarks.modelexpress_end import HostBackend
from benchmarks.swarm.holder import Holder

_PATIENCE_SECONDS = 3600


class Peer(Holder):
    def register(self, name, address):
        os.environ["MX_WORKER_HOST"] = address
        self._manager = NixlTransferManager(name, 0, accelerator_backend=HostBackend())
        self._manager.initialize()
        metadata = self._manager.register_tensors(self.tensors)
        return metadata, list(map(dataclasses.asdict, self._manager.tensor_descriptors))

    def meet(self, metadata, descriptors):
        descriptors = [TensorDescriptor(**fields) for fields in descriptors]
        self._metadata, self._descriptors = metadata, descriptors
        self._peer = self._manager.add_remote_agent(metadata)
        self._receive([min(descriptors, key=lambda tensor: tensor.size)])  # UCX connects lazily.

    def move(self):
        self._receive(self._descriptors)

    def _receive(self, descriptors):
        self._manager.receive_from_source(
            self._metadata, descriptors, _PATIENCE_SECONDS, remote_agent_name=self._peer
        )
