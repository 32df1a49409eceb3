"""One end of a ModelExpress transfer. It runs under the Python that has `modelexpress`."""

import dataclasses
import time
import zlib

import torch
from modelexpress.accelerators import CudaAcceleratorBackend
from modelexpress.nixl_transfer import NixlTransferManager
from modelexpress.types import TensorDescriptor

from weightwire.cli.bench.models import Model


class HostBackend(CudaAcceleratorBackend):
    """The client assumes CUDA. This points it at host memory."""

    name = torch_device_type = "cpu"
    nixl_mem_type = "DRAM"

    def set_device(self, device_id):
        pass

    def synchronize(self, device_id=None):
        pass

    def is_accel_tensor(self, tensor):
        return True


class End:
    def register(self, name, shape, nbytes):
        self.model = Model(shape, nbytes)
        self.manager = NixlTransferManager(name, 0, accelerator_backend=HostBackend())
        self.manager.initialize()
        metadata = self.manager.register_tensors(self.model.tensors)
        return metadata.hex(), list(map(dataclasses.asdict, self.manager.tensor_descriptors))

    def meet(self, metadata, descriptors):
        self.source = bytes.fromhex(metadata), [TensorDescriptor(**d) for d in descriptors]
        self.peer = self.manager.add_remote_agent(self.source[0])  # Once, outside its times.

    def advance(self):
        self.model.advance()

    def receive(self):
        began = time.perf_counter()
        self.manager.receive_from_source(*self.source, 300, remote_agent_name=self.peer)
        return time.perf_counter() - began

    def checksum(self):
        value = 0
        for tensor in self.model.tensors.values():
            value = zlib.crc32(tensor.view(torch.uint8).numpy(), value)
        return value
