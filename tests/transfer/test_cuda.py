"""What only a real device shows: the kernel, the driver, streams, graphs and device memory."""

import importlib.util
import itertools
import operator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import xxhash

from tests.support import layouts
from tests.support.cuda_peer import sha256
from tests.support.devices import failures
from tests.support.layouts import assert_same_bytes, blank_like
from weightwire.cli.worker import Worker
from weightwire.fabric.machine import has_rdma
from weightwire.layout.blocks import BLOCK_BYTES
from weightwire.memory import device_digests, driver
from weightwire.memory.buffers import BufferPool
from weightwire.memory.tensors import memory_of
from weightwire.memory.window import digest_blocks
from weightwire.transport.nixl_registry import Registry

pytestmark = pytest.mark.gpu


def sum64(tensors, pool_bytes=8 << 20):
    torch.cuda.synchronize()
    return digest_blocks(memory_of(tensors), "sum64", BufferPool(pool_bytes, 5)).tolist()


@pytest.fixture
def reader(server, transport):
    with Worker("tests.support.cuda_peer:Reader") as worker:
        worker.call("connect", server, transport)
        yield worker


@contextmanager
def at_most(nbytes):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    yield
    assert torch.cuda.max_memory_allocated() - before <= nbytes


@pytest.mark.parametrize("kernel", [True, False])
def test_digests_are_the_hosts_at_any_address_and_length(monkeypatch, kernel):
    if not kernel:
        monkeypatch.setattr(device_digests, "has_kernel", lambda device: False)
    elif importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton")
    assert device_digests.has_kernel(torch.device("cuda", 0)) == kernel
    data = layouts.noise((3 * BLOCK_BYTES,), torch.uint8)
    lengths = (*range(1, 10), 8191, 32768, 32771, BLOCK_BYTES, 2 * BLOCK_BYTES + 2)

    def cuts(whole):
        return {f"{at}+{n}": whole[at : at + n] for at in range(5) for n in lengths}

    expected = sum64(cuts(data) | layouts.strided_values())
    assert sum64(cuts(data.cuda()) | layouts.strided_values("cuda")) == expected


def test_the_kernel_makes_the_xxh3_of_the_library():
    pytest.importorskip("triton")
    data = layouts.noise((BLOCK_BYTES + 64,), torch.uint8)
    ours = data.cuda()
    lengths = (*range(1, 300, 7), *range(240, 3200, 8), 43008, BLOCK_BYTES - 8, BLOCK_BYTES)
    cuts = {f"{at}+{n}": slice(at, at + n) for at in (0, 4, 8, 56) for n in lengths}
    memory = memory_of({name: ours[cut] for name, cut in cuts.items()})
    assert device_digests.kernel_takes(ours.device, "xxh3", memory.placement.runs).sum() > 1000
    expected = [
        xxhash.xxh3_64_intdigest(data[cuts[name]].numpy()) for name in memory.manifest.names
    ]
    assert digest_blocks(memory, "xxh3", BufferPool(8 << 20, 5)).tolist() == expected


def test_no_table_is_left_in_the_pool_of_the_callers_thread():
    """vLLM loads inside such a pool, and discards all that is in it when it sleeps."""
    weights, pool = {"w": torch.ones(1 << 16, device="cuda")}, torch.cuda.MemPool()
    for table in ("_weights", "_xxh3_constants", "_try_kernel"):
        getattr(device_digests, table).cache_clear()
    with torch.cuda.use_mem_pool(pool):
        sum64(weights)
        assert sum(segment["allocated_size"] for segment in pool.snapshot()) == 0
        theirs = torch.ones(1024, device="cuda")
        assert sum(segment["allocated_size"] for segment in pool.snapshot()) == theirs.nbytes


def test_a_holder_whose_triton_cannot_compile_still_serves(spawn, server, connect, model, tmp_path):
    holder = spawn(server, env={"CC": "false", "TRITON_CACHE_DIR": str(tmp_path)})
    holder.call("publish", model, "oddities", "cuda")
    assert_same_bytes(connect().pull(model, "1").tensors, layouts.oddities())


@pytest.mark.parametrize("way", ["batch", "one by one", "torch"])
def test_every_way_of_copying_moves_the_same_bytes(connect, model, monkeypatch, way):
    if way == "one by one":
        monkeypatch.setattr(driver, "_batch_call", lambda: None)
    if way == "torch":
        monkeypatch.setattr(driver, "_driver", lambda: None)
    expected = layouts.experts() | layouts.oddities()
    into = blank_like(expected, "cuda")
    connect().publish(model, "1", {name: tensor.cuda() for name, tensor in expected.items()})
    connect(transport="tcp").pull(model, "1", into)
    assert_same_bytes(into, expected)


@pytest.mark.parametrize("expandable", [False, True])
def test_many_small_tensors_from_either_allocator(
    spawn, server, connect, model, transport, expandable
):
    holder = spawn(server, env={"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"})
    for case in ("experts", "plain"):
        holder.call("publish", model, case, "cuda", version=case)
        expected = layouts.build(case, "cpu")
        into = blank_like(expected, "cuda")
        assert not failures(connect(transport=transport).pull(model, case, into).report)
        assert_same_bytes(into, expected)


@pytest.mark.parametrize("staging", ["cpu", "cuda"])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_copies_by_address_at_any_alignment_touch_nothing_else(connect, model, staging, home):
    lengths = (*range(1, 18), 65535, 65536, 65544, BLOCK_BYTES, 2 * BLOCK_BYTES + 3)
    data = layouts.noise((3 * BLOCK_BYTES,), torch.uint8)
    expected = {f"{at}+{n}": data[at : at + n] for at in (0, 1, 4, 8) for n in lengths}
    ours = data.to(home)
    given = {f"{at}+{n}": ours[at : at + n] for at in (0, 1, 4, 8) for n in lengths}
    connect(staging_device=staging).publish(model, "1", given, copy=True)
    for offset, staged in itertools.product((8, 3), (False, True)):
        around = {
            name: torch.full((len(part) + 16,), 7, dtype=torch.uint8, device="cuda")
            for name, part in expected.items()
        }
        into = {name: room[offset : offset - 16] for name, room in around.items()}
        reader = connect(staging_device=staging, transport="local")
        with reader.pull(model, "1", into, staged=staged, serve=False) as holding:
            if staged:
                versions = [tensor._version for tensor in into.values()]
                holding.apply()
                assert all(map(operator.lt, versions, (each._version for each in into.values())))
        assert_same_bytes(into, expected)
        for room in around.values():
            assert (room[:offset] == 7).all() and (room[offset - 16 :] == 7).all()


def test_nixl_leaves_host_pages_as_cuda_found_them(connect, model):
    """CUDA refuses to copy a tensor that lies partly on pages which were pinned for another."""
    torch.ones(1, device="cuda")
    weights, into = torch.ones(1 << 16), torch.zeros(1 << 16)
    connect(transport="nixl").publish(model, "1", {"w": weights})
    connect(transport="nixl").pull(model, "1", {"w": into})
    assert torch.equal(into, weights)
    assert not weights.is_pinned() and not into.is_pinned()
    assert torch.ones(1, device="cuda").item() == 1


def test_tensors_that_share_an_allocation_share_a_registration():
    tensors, registry = layouts.build("experts", "cuda"), Registry(len, len, int)
    registry.cover(memory_of(tensors), may_drop=True)
    snapshot = torch.cuda.memory_snapshot()
    segments = {(s["address"], s["address"] + s["total_size"], 0) for s in snapshot}
    assert registry.spans and set(registry.spans) <= segments
    del tensors
    torch.cuda.empty_cache()
    assert registry.due(0)


def test_weights_that_were_offloaded_are_served_from_their_new_memory(connect, model, reader):
    trainer = connect()
    torch.cuda.empty_cache()
    weights = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    for step in range(3):
        weights.fill_(step)
        with trainer.publish(model, str(step), {"w": weights}):
            pulled = reader.call("pull", model, str(step))
        assert pulled == sha256({"w": weights})
        weights.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        weights.untyped_storage().resize_(weights.nbytes)


_NIXL_ABORTS = pytest.mark.xfail(not has_rdma(), run=False, reason="NIXL aborts the holder")


@pytest.mark.parametrize(
    "transport", ["auto", "tcp", "local", pytest.param("nixl", marks=_NIXL_ABORTS)]
)
def test_serving_does_not_ruin_the_capture_of_a_graph(connect, model, reader):
    weights = layouts.strided_values("cuda") | layouts.build("plain", "cuda", count=2)
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    connect().publish(model, "1", weights)
    with torch.cuda.graph(graph):
        counter += 1
        pulled = reader.call("pull", model, "1")
        counter += 1
    graph.replay()
    assert counter.item() == 2
    assert pulled == sha256(weights)


def test_verbs_wait_for_the_callers_stream(connect, model, transport):
    weights, into = torch.zeros(2, 1 << 20, device="cuda")
    trainer, worker = connect(), connect(transport=transport)
    for step in (1, 2):  # The first also starts all that might wait for the device by chance.
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            weights.fill_(step)
            with trainer.publish(model, str(step), {"w": weights}):
                torch.cuda._sleep(10**9)
                into.fill_(-1)
                worker.pull(model, str(step), {"w": into}).release()
        torch.cuda.synchronize()
        assert (into == step).all()


def test_scratch_memory_does_not_grow_with_the_threads():
    tensors, pool_bytes = {"w": torch.ones(4096, 4096, device="cuda").T}, 16 << 20
    expected = sum64(tensors)
    with at_most(pool_bytes), ThreadPoolExecutor(16) as threads:
        memory = memory_of(tensors)
        pools = [BufferPool(pool_bytes, 5) for _ in range(16)]
        for digests in threads.map(lambda pool: digest_blocks(memory, "sum64", pool), pools):
            assert digests.tolist() == expected


def test_overlapping_strided_destinations_stay_within_the_buffers(connect, model):
    large, buffer_bytes = layouts.noise((4096, 2048), torch.int32), 16 << 20
    connect().publish(model, "1", {"large": large, "small": large[0, :8]})
    ours = layouts.guarded((2048, 4096), torch.int32, "cuda").T
    with at_most(buffer_bytes):
        connect(buffer_bytes=buffer_bytes).pull(model, "1", {"large": ours, "small": ours[0, :8]})
    assert torch.equal(ours.cpu(), large)
