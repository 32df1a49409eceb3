"""`staged=True` and `apply`."""

import pytest
import torch
from torch import nn

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICES, passing_tensors_on, torch_device
from tests.support.layouts import assert_same_bytes, blank_like, plain, untouched
from tests.support.sharding import assert_holds, blanked, indexed, is_blank, part, published
from tests.support.waiting import after_first_piece, eventually

STAGING = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def pulled(client, model, version):
    return client.pull(model, version, serve=False).tensors


@pytest.mark.parametrize("staging", STAGING)
@pytest.mark.parametrize("device", DEVICES)
def test_the_model_and_its_readers_see_the_old_version_until_apply(connect, model, device, staging):
    worker, reader, buffers = connect(staging_device=staging), connect(), set()
    into = blank_like(plain(count=3), torch_device(device))
    with connect().publish(model, "0", plain(0, 3)), passing_tensors_on(device):
        worker.pull(model, "0", into)
    for step in (1, 2, 3):
        with connect().publish(model, str(step), plain(step, 3)):
            holding = worker.pull(model, str(step), into, staged=True)
        buffers.add(int(holding._offer.memory.placement.regions.address[0]))
        assert_same_bytes(into, plain(step - 1, 3))
        for version in (step - 1, step):
            assert_same_bytes(pulled(reader, model, str(version)), plain(version, 3))
        eventually(lambda holding=holding: not holding._offer.pulls)

        with passing_tensors_on(device):
            holding.apply()
        assert_same_bytes(into, plain(step, 3))
        assert_same_bytes(pulled(reader, model, str(step)), plain(step, 3))
        assert [info.holders for info in reader.versions(model)] == [0] * step + [1]
        assert holding.tensors["w0"] is into["w0"]
        assert holding.report.seconds == pytest.approx(sum(holding.report.stages.values()))
    assert len(buffers) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_views_are_applied_in_place(connect, model, device):
    connect().publish(model, "1", layouts.dense_values())
    (into, parents), (direct, expected) = (layouts.views(torch_device(device)) for _ in "12")
    with passing_tensors_on(device):
        holding = connect().pull(model, "1", into, staged=True, serve=False)
        assert untouched(parents)
        holding.apply()
        connect().pull(model, "1", direct)
    assert_same_bytes(parents, expected)


def test_a_cast_from_several_ranks_into_shards(connect, model):
    whole = indexed({"w": (30, 20)})
    into = blanked({"w": part(whole["w"].half(), (1, 2, 1))})
    with published(connect(), model, [{"w": part(whole["w"], (0, 4, r))} for r in range(4)]):
        holding = connect().pull(model, "1", into, staged=True, cast=True)
    assert is_blank(into)
    with pytest.raises(ww.InvalidInput, match="call apply"):
        holding.tensors  # noqa: B018
    holding.apply()
    assert_holds(into, whole)


def test_a_module_may_move_its_tensors_before_apply_but_not_reshape_them(connect, model):
    trained, served = nn.Linear(4, 3), nn.Linear(4, 3)
    connect().publish(model, "1", trained)
    holding = connect().pull(model, "1", served, staged=True)
    served.bias.data = torch.zeros(5)
    with pytest.raises(ww.LayoutMismatch, match="changed since the pull"):
        holding.apply()
    served.bias.data = torch.zeros(3)
    holding.apply()
    assert torch.equal(served(inputs := torch.randn(2, 4)), trained(inputs))


@pytest.mark.parametrize("case", ["tied", "nested"])
@pytest.mark.parametrize("differ", [False, True])
def test_overlapping_destinations_are_judged_at_the_pull(connect, model, case, differ):
    apart = {"untie" if case == "tied" else "apart": True}
    connect().publish(model, "1", theirs := layouts.build(case, "cpu", differ=differ, **apart))
    into = layouts.build(case, "cpu")
    for tensor in into.values():
        tensor.zero_()
    if differ:
        with pytest.raises(ww.LayoutMismatch, match="share memory"):
            connect().pull(model, "1", into, staged=True)
        assert connect().describe(model, "1").holders == 1
    else:
        connect().pull(model, "1", into, staged=True).apply()
        assert_same_bytes(into, theirs)


def test_apply_does_not_wait_for_or_spoil_a_reader_of_the_buffer(connect, model):
    worker, into = connect(), blank_like(plain())
    connect().publish(model, "2", plain(2))
    with connect().publish(model, "1", plain(1)):
        holding = worker.pull(model, "1", into, staged=True)

    def apply_and_stage_the_next():
        holding.apply()
        worker.pull(model, "2", into, staged=True).apply()

    with after_first_piece(apply_and_stage_the_next):
        assert_same_bytes(pulled(connect(), model, "1"), plain(1))
    assert_same_bytes(into, plain(2))
    eventually(lambda: len(worker._node._offers) == 1)


def test_a_staged_pull_that_fails_leaves_the_model_as_it_was(connect, model):
    holding, into = connect().publish(model, "1", plain()), blank_like(plain())
    with (
        after_first_piece(lambda: holding.release(timeout=0)),
        pytest.raises(ww.TransferFailed, match="is unchanged") as failure,
    ):
        connect().pull(model, "1", into, staged=True, timeout=0.5)
    assert untouched(into)
    assert not failure.value.dirty


def test_apply_works_once_and_only_on_a_staged_pull(connect, model):
    client, tensors = connect(), plain(count=1)
    holdings = [client.publish(model, "1", tensors), client.pull(model, "1")]
    holdings += [client.pull(model, "1", blank_like(tensors), staged=True) for _ in range(2)]
    holdings[2].apply()
    holdings[3].release()
    for holding in holdings:
        with pytest.raises(ww.InvalidInput, match="nothing to apply"):
            holding.apply()
    with pytest.raises(ww.InvalidInput, match="needs the `into`"):
        client.pull(model, "1", staged=True)
