"""The unmodified client in each of its roles. This runs under the Python that has it."""

import os
import uuid
from pathlib import Path
from types import SimpleNamespace

import grpc
import modelexpress_rl as rl
import torch
import torch.distributed as dist
from modelexpress import load_strategy, model_pb2, nixl_transfer, p2p_pb2, tensor_utils
from modelexpress.adapter import EngineAdapter
from modelexpress.load_strategy.rdma_strategy import RdmaStrategy
from modelexpress.metadata import worker_server
from modelexpress.metadata.client_factory import create_metadata_client
from modelexpress.metadata.source_id import compute_mx_source_id
from modelexpress.refit.reshard import verify
from modelexpress.refit.reshard.rendezvous import unwrap_rendezvous_blob
from modelexpress_rl.inference import nixl_staged_transfer
from modelexpress_rl.inference.engines.sglang import installer
from modelexpress_rl.inference.source.trainer import TrainerSourceResolver
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.modelexpress_end import HostBackend
from tests.modelexpress.support import weights
from tests.support.waiting import free_port

nixl_transfer.CudaAcceleratorBackend = HostBackend  # The trainer takes no argument for it.
TTL = 90  # Their default. Quick heartbeats would make it shorter than a restart.


def schema_of(module):
    def field(f):
        kind, group = f.message_type or f.enum_type, f.containing_oneof
        return (
            f.name,
            f.type,
            f.is_repeated,
            f.has_presence,
            kind and kind.name,
            group and group.name,
        )

    def call(c):
        return c.input_type.name, c.output_type.name, c.server_streaming

    file = module.DESCRIPTOR
    return {
        **{
            n: {f.number: field(f) for f in m.fields if f.name != "publication"}
            for n, m in file.message_types_by_name.items()
        },
        **{n: {v.number: v.name for v in e.values} for n, e in file.enum_types_by_name.items()},
        **{n: {c.name: call(c) for c in s.methods} for n, s in file.services_by_name.items()},
    }


class Adapter(EngineAdapter):
    def discover_tensors(self, result):
        return tensor_utils.collect_module_tensors(result.model, accelerator_backend=HostBackend())


class Stock:
    """One process plays any number of parts, because each start costs seconds."""

    def __init__(self):
        self.replicas, self.trainer, self.generator, self.manager = {}, None, None, None
        self.environment = dict(os.environ)

    def use(self, server, **variables):
        """Ends whatever the last test left."""
        for name in list(self.replicas):
            self.stop(name)
        for client in filter(None, (self.trainer, self.generator)):
            client.close()
        if self.manager is not None:
            self.manager.shutdown()
        self.trainer = self.generator = self.manager = None
        os.environ.clear()
        os.environ.update(self.environment | variables)
        self.server = server
        self.control = server and rl.ModelExpressControlClient.connect(server_url=server)

    # A replica.

    def serve(self, name, seed, port=None, **identity):
        model, context = self._replica(name, seed, port, identity)
        load_strategy.register_tensors(model, context)
        load_strategy.publish_metadata(context)
        return context.worker_id

    def load(self, name, **identity):
        model, context = self._replica(name, 999, None, identity)
        RdmaStrategy().load(load_strategy.LoadResult(value=model, model=model), context)
        return weights.fingerprint(model)

    def ready(self, **identity):
        wanted, client = p2p_pb2.SourceIdentity(**identity), create_metadata_client(0, self.server)
        try:
            found = client.list_sources(wanted, p2p_pb2.SOURCE_STATUS_READY).instances
            return [ref.worker_id for ref in found]
        finally:
            client.close()

    def drain(self, name, seconds):
        try:
            load_strategy.drain_tensor_readers(self.replicas[name][1], timeout=seconds)
        except TimeoutError:
            return False
        return True

    def refit(self, name, seed):
        model, context = self.replicas[name]
        load_strategy.drain_tensor_readers(context, timeout=20)
        load_strategy.unpublish_metadata(context)
        model.load_state_dict((new := weights.Net(seed)).state_dict())
        model.scale.copy_(new.scale)
        load_strategy.publish_metadata(context)

    def stop(self, name):
        _, context = self.replicas.pop(name)
        load_strategy.unpublish_metadata(context)
        if context.nixl_manager is not None:
            context.nixl_manager.shutdown()
        context.mx_client.close()

    def lease(self, endpoint, source_id):
        self.read_lease, _ = worker_server.prepare_tensor_read(endpoint, source_id)
        return len(self.read_lease.manifest.tensors)

    def end_lease(self):
        self.read_lease.release()

    def meet(self, endpoint, source_id):
        """As a long-lived reader does: with one agent, whichever peer it reads."""
        if self.manager is None:
            self.manager = nixl_transfer.NixlTransferManager(
                uuid.uuid4().hex, 0, free_port(), accelerator_backend=HostBackend()
            )
            self.manager.initialize()
            self.manager.register_tensors(landing := {"w": torch.zeros(1 << 18)})
            self.landing = landing
        lease, _ = worker_server.prepare_tensor_read(endpoint, source_id)
        lease.release()
        self.met, (host, _, port) = lease.manifest, lease.manifest.metadata_endpoint.rpartition(":")
        self.manager.fetch_remote_and_wait(self.met.agent_name, host, int(port), 20)

    def peek(self):
        """What it reads from the peer that it met, or `None` if that fails."""
        (tensor,), landing = self.met.tensors, self.landing["w"].zero_()
        reads = [(tensor.addr, landing.data_ptr(), tensor.size, 0)]
        try:
            self.manager.execute_read_batch(self.met.agent_name, reads, timeout_seconds=3)
        except Exception:  # noqa: BLE001  NIXL's errors share no base class.
            return None
        return landing.unique().tolist()

    def _replica(self, name, seed, port, identity):
        os.environ["MX_METADATA_PORT"] = str(free_port())
        os.environ["MX_WORKER_GRPC_PORT"] = str(port or free_port())
        context = load_strategy.LoadContext(
            model_config=None,
            load_config=None,
            target_device=torch.device("cpu"),
            global_rank=0,
            worker_rank=0,
            local_rank=0,
            device_id=0,
            identity=p2p_pb2.SourceIdentity(**identity),
            mx_client=create_metadata_client(0, self.server),
            mx_server_url=self.server,
            worker_id=f"{name}-{uuid.uuid4().hex[:8]}",
            adapter=Adapter(),
            accelerator_backend=HostBackend(),
        )
        self.replicas[name] = weights.Net(seed), context
        return self.replicas[name]

    # A trainer that serves its memory, and the parts of a generator that read it.

    def join(self, store=None, rank=0, size=1):
        if dist.is_initialized():
            dist.destroy_process_group()
        shared = dist.HashStore() if store is None else dist.FileStore(store, size)
        dist.init_process_group("gloo", store=shared, rank=rank, world_size=size)

    def bind(self, model, seed):
        os.environ["MX_METADATA_PORT"] = str(free_port())
        os.environ["MX_WORKER_GRPC_PORT"] = str(free_port())
        config = rl.ModelExpressTrainerConfig(
            model_name=model,
            server_url=self.server,
            device_id=0,
            registration_ttl_seconds=TTL,
            engine_context=rl.FSDPTrainerContext(),
        )
        self.trainer = rl.ModelExpressTrainerClient.initialize(config)
        self.tensors = self._sharded(seed)
        return self.trainer.bind_tensors(self.tensors)

    def step(self, seed):
        for tensor, values in zip(self.tensors.values(), self._sharded(seed).values(), strict=True):
            tensor.copy_(values)

    def create(self, model, uid, slots):
        self.control.create_weight_version(
            model_name=model,
            uid=uid,
            idempotency_key=uid,
            payload_format=rl.WeightPayloadFormat.FULL_TENSOR,
            expected_source_slots=slots,
        )

    def publish(self, uid):
        self.trainer.publish_version(version=self.control.get_weight_version(uid).ref)
        return self.state(uid)

    def state(self, uid):
        return self.control.get_weight_version(uid).state.value

    def answers(self, uid):
        try:
            return self.state(uid)
        except grpc.RpcError:
            return None

    def delete(self, uid):
        self.control.delete_weight_version(uid)

    def release(self, uid):
        self.trainer.release_version(version=self.control.get_weight_version(uid).ref)

    def read(self, uid):
        """Every shard of every slot, put together. Says too whether their digests were right."""
        resolver = TrainerSourceResolver(
            service=lambda: self.control._service, rpc_timeout_seconds=30
        )
        candidate = next(iter(resolver.candidates(self.control.get_weight_version(uid))))
        manifests = [source.transport.manifest for source in candidate.inputs.sources]
        merged = nixl_staged_transfer._resolve_sources(manifests)  # The generator's own checks.
        tables = list(map(unwrap_rendezvous_blob, manifests))
        wholes, verdicts = {}, []
        manager = nixl_transfer.NixlTransferManager(
            uuid.uuid4().hex, 0, accelerator_backend=HostBackend()
        )
        manager.initialize()
        landing = torch.empty(4 << 20, dtype=torch.uint8)
        manager.register_tensors({"landing": landing})
        for table in tables:
            remote = manager.add_remote_agent(table.agent_metadata)
            for tensor, shard in ((t, s) for t in table.tensors for s in t.shards):
                dtype = getattr(torch, tensor.dtype.removeprefix("torch."))
                part = landing[: torch.Size(shard.shape).numel() * tensor.elsize]
                reads = [(shard.addr, part.data_ptr(), len(part), shard.device_id)]
                manager.execute_read_batch(remote, reads, timeout_seconds=30)
                whole = wholes.setdefault(tensor.name, torch.zeros(tensor.full_shape, dtype=dtype))
                box = zip(shard.shard_offset, shard.shape, strict=True)
                whole[tuple(slice(at, at + n) for at, n in box)] = part.view(dtype).view(
                    shard.shape
                )
                verdicts.append(shard.digest and shard.digest == verify.tensor_digest(part))
        manager.shutdown()
        assert merged.sources.keys() == wholes.keys()
        return weights.sha256_of(wholes), sorted(set(verdicts))

    def digest(self, data):
        return verify.tensor_digest(torch.tensor(list(bytes.fromhex(data)), dtype=torch.uint8))

    def both_at_once(self):
        """Each library's messages and routes, after importing ours beside theirs."""
        from weightwire.integrations.modelexpress import Identity
        from weightwire.modelexpress.protocol import model_pb2 as model
        from weightwire.modelexpress.protocol import p2p_pb2 as p2p
        from weightwire.modelexpress.protocol import refit_pb2 as refit

        ids = compute_mx_source_id(p2p_pb2.SourceIdentity(model_name="É")), Identity("É").source_id
        pairs = (p2p_pb2, p2p), (rl.refit_pb2, refit), (model_pb2, model)
        return [ids, *([schema_of(theirs), schema_of(ours)] for theirs, ours in pairs)]

    def _sharded(self, seed):
        if dist.get_world_size() == 1:
            return weights.state(seed)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return {n: distribute_tensor(t, mesh, [Shard(0)]) for n, t in weights.state(seed).items()}

    # Checkpoints and deltas through S3.

    def start_storing(self, model, folder, prefix):
        self.model, self.prefix, seed = model, prefix, Path(folder, "seed")
        seed.mkdir()
        save_file(weights.state(0), seed / "model.safetensors")
        self._create_stored("base", "FULL_HF_CHECKPOINT", state=rl.WeightVersionState.READY)
        both = {
            "storage_type": rl.ObjectStorageType.S3,
            "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
            "region_name": os.environ["AWS_REGION"],
            "initial_base_version_id": "base",
            "seed_checkpoint_path": seed,
        }
        self.trainer = rl.ModelExpressTrainerClient.initialize(
            rl.ModelExpressTrainerConfig(
                model_name=model,
                server_url=self.server,
                staging_mode=rl.TrainerStagingMode.WRITE_TO_STORAGE,
                payload_format=rl.WeightPayloadFormat.XOR_DELTA,
                object_storage=rl.ObjectStorageConfig(uri_prefix=prefix, **both),
            )
        )
        self.trainer.prepare_delta_base(hf_tensor_iter=[list(weights.state(0).items())])
        runner = SimpleNamespace(model_config=SimpleNamespace(model_path=str(seed)))
        storage = rl.ObjectStorageGeneratorConfig(refit_checkpoint_dir=Path(folder, "kept"), **both)
        self.generator = rl.ModelExpressGeneratorClient.initialize(
            rl.ModelExpressGeneratorConfig(
                model_name=model,
                server_url=self.server,
                engine_context=rl.SglangGeneratorContext(runner),
                object_storage=storage,
                registration_ttl_seconds=TTL,
                lease_ttl_seconds=TTL,
            )
        )

    def store(self, uid, seed, base=None):
        form = "XOR_DELTA" if base else "FULL_HF_CHECKPOINT"
        version = self._create_stored(uid, form, base_version_id=base)
        buckets = [list(weights.state(seed).items())]
        self.trainer.stage_shard(version=version.ref, hf_tensor_iter=buckets).publish()
        self.control.update_weight_version_state(uid, rl.WeightVersionState.READY)

    def apply(self, uid):
        installed = {}

        def install(_, prepared):
            for file in Path(prepared.path).glob("*.safetensors"):
                installed.update(weights.sha256_of(load_file(file)))

        installer._SglangInstaller._install_checkpoint = install  # There is no engine here.
        staged = self.generator.stage_weight(version=self.control.get_weight_version(uid).ref)
        self.generator.apply_weight(staged)
        staged.release()
        return installed

    def _create_stored(self, uid, form, **more):
        uri = f"{self.prefix}/{uid}/model.safetensors.index.json"
        return self.control.create_weight_version(
            model_name=self.model,
            uid=uid,
            idempotency_key=uid,
            payload_format=rl.WeightPayloadFormat[form],
            object_storage=rl.ObjectStorageSource(rl.ObjectStorageType.S3, uri),
            **more,
        )
