"""`copy=True`, `dtype=`, and tensors that come one by one."""

import pytest
import torch

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICES, passing_tensors_on, torch_device
from tests.support.layouts import assert_same_bytes, noise
from tests.support.sharding import assert_holds, indexed, part, published

STAGING = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def addresses(holding):
    return set(holding._offer.memory.placement.regions.address.tolist())


def pulled(client, model, version="1"):
    return client.pull(model, version, serve=False).tensors


@pytest.mark.parametrize("staging", STAGING)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["oddities", "strided_values", "tied", "nested"])
def test_a_snapshot_is_exact_and_lets_the_caller_go_on(connect, model, case, device, staging):
    tensors = layouts.build(case, torch_device(device))
    with passing_tensors_on(device):
        report = connect(staging_device=staging).publish(model, "1", tensors, copy=True).report
    for tensor in tensors.values():
        tensor.untyped_storage().fill_(0)
    expected, holding = layouts.build(case, "cpu"), connect().pull(model, "1")
    assert_same_bytes(holding.tensors, expected)
    assert report.nbytes == connect().publish(model, "2", expected).report.nbytes
    assert report.stages["staging"] > 0


@pytest.mark.parametrize("staging", STAGING)
@pytest.mark.parametrize("one_by_one", [False, True])
def test_buffers_are_reused_but_never_by_two_live_versions(connect, model, one_by_one, staging):
    trainer, reader, seen, live = connect(staging_device=staging), connect(), [], []
    for step in range(6):
        tensors = layouts.plain(step, count=3)
        with torch.inference_mode(step % 3 == 0):
            given = iter(tensors.items()) if one_by_one else tensors
            live.append(trainer.publish(model, str(step), given, copy=True))
        seen.append(addresses(live[-1]))
        for holding in live:
            expected = layouts.plain(int(holding.version), count=3)
            assert_same_bytes(pulled(reader, model, holding.version), expected)
        if len(live) == 2:
            (old := live.pop(0)).release()
            old.release()
    assert seen == seen[:2] * 3
    assert seen[0].isdisjoint(seen[1])


def test_a_snapshot_follows_a_model_whose_tensors_change(connect, model):
    client = connect()
    for step, case in enumerate(["tied", "plain", "oddities", "tied", "plain"]):
        tensors = layouts.build(case, "cpu")
        with client.publish(model, str(step), tensors.items() if step % 2 else tensors, copy=True):
            assert_same_bytes(pulled(client, model, str(step)), tensors)


def test_a_snapshot_that_the_caller_has_seen_is_never_overwritten(connect, model):
    client, whole = connect(), indexed({"w": (4, 4)})
    with client.publish(
        model, "1", {"w": [part(whole["w"], (1, 2, r)) for r in (0, 1)]}, copy=True
    ) as seen:
        kept = seen.tensors
    with client.publish(model, "2", {"w": torch.zeros(4, 4)}, copy=True) as unseen:
        assert_holds(kept, whole)
    with pytest.raises(ww.InvalidInput, match="before release"):
        unseen.tensors  # noqa: B018


@pytest.mark.parametrize("device", DEVICES)
def test_dtype_casts_floats_by_name_and_passes_the_rest(connect, model, device):
    tied, values = torch.randn(30, 7), torch.randn(5, 9).T
    tensors = {"embed": tied, "head": tied, "a.router.bias": values, "a.norm": values.half()}
    tensors |= {"a.w": values * 3, "ids": torch.arange(3), "double": values.double()}
    tensors["fp8"] = noise((9,), torch.float8_e4m3fn)
    rules = {
        "*.router.*": None,
        "*.norm": torch.float32,
        "head": torch.float16,
        "*": torch.bfloat16,
    }
    given = {name: tensor.to(torch_device(device)) for name, tensor in tensors.items()}
    with passing_tensors_on(device):
        connect().publish(model, "1", given, dtype=rules)
        connect().publish(model, "2", iter(given.items()), dtype=rules)
    casts = {"embed": tied.bfloat16(), "head": tied.half(), "a.norm": values.half().float()}
    for version in "12":
        expected = tensors | casts | {"a.w": (values * 3).bfloat16()}
        assert_same_bytes(pulled(connect(), model, version), expected)


def test_ranks_cast_before_the_wire(connect, model):
    whole = {"w": torch.randn(50, 40)}
    states = [{"w": part(whole["w"], (1, 3, rank))} for rank in range(3)]
    with published(connect(), model, states, dtype=torch.bfloat16):
        holding = connect().pull(model, "1")
    assert_same_bytes(holding.tensors, {"w": whole["w"].bfloat16()})
    assert holding.report.wire_bytes == 4000


@pytest.mark.parametrize("device", STAGING)
def test_a_generator_may_reuse_one_buffer_for_every_tensor(connect, model, device):
    whole = indexed({"a": (6, 2), "b": (6, 2), "c": (12, 2)})

    def gathered():
        buffer = torch.empty(6, 2, device=device)
        yield from ((name, buffer.copy_(whole[name])) for name in "ab")
        for row in (0, 6):
            yield "c", ww.Shard(buffer.copy_(whole["c"][row : row + 6]), (row, 0), (12, 2))

    connect().publish(model, "1", gathered())
    assert_same_bytes(pulled(connect(), model), whole)


def broken():
    yield "w", torch.ones(3)
    raise ZeroDivisionError


@pytest.mark.parametrize(
    ("tensors", "options", "error", "story"),
    [
        (broken, {}, ZeroDivisionError, None),
        (lambda: [("w", torch.ones(3))] * 2, {}, ww.InvalidInput, "'w' comes twice"),
        (lambda: [torch.ones(2)], {}, ww.InvalidInput, r"\(name, tensor\) pairs"),
        (lambda: [("w", torch.ones(3, device="meta"))], {}, ww.InvalidInput, "meta"),
        (lambda: [("w", 3)], {}, ww.InvalidInput, "'w' is a int"),
        (list, {}, ww.InvalidInput, "no tensors"),
        (layouts.tied, {"dtype": torch.int8}, ww.InvalidInput, "`dtype` takes"),
        (layouts.tied, {"dtype": {"*": "bf16"}}, ww.InvalidInput, "`dtype` takes"),
        (layouts.tied, {"copy": True}, ww.Conflict, "retire"),
    ],
)
def test_a_publish_that_fails_leaves_nothing_behind(connect, model, tensors, options, error, story):
    client, first = connect(), connect().publish(model, "1", layouts.plain(count=1))
    with pytest.raises(error, match=story):
        client.publish(model, "1", tensors(), **options)
    assert (client._node._offers, [info.holders for info in client.versions(model)]) == ({}, [1])
    first.release()
    client.publish(model, "1", layouts.tied(), copy=True)
    assert_same_bytes(pulled(client, model), layouts.tied())


def test_a_staging_device_that_is_not_there_is_named(connect, model):
    with pytest.raises(ww.InvalidInput, match="There is no device 'cuda:99'"):
        connect(staging_device="cuda:99").publish(model, "1", layouts.tied(), copy=True)
