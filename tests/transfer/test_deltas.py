"""Deltas between holders and readers."""

import gc
import math
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import weightwire as ww
from tests.support.devices import DEVICE_PAIRS, passing_tensors_on, torch_device
from tests.support.layouts import assert_same_bytes, blank_like, noise, raw, views
from tests.support.sharding import published
from tests.support.steps import (
    BLOCK,
    assert_exact,
    assert_was_delta,
    copy_of,
    cut,
    nbytes,
    stepped,
    weights,
)
from weightwire.fabric import delta_cost
from weightwire.layout.dtypes import DTYPES
from weightwire.memory import gil, patches
from weightwire.memory.slots import Slot
from weightwire.transfer.deltas import snapshots
from weightwire.transfer.deltas.patches import Patches
from weightwire.transfer.discovery import roster
from weightwire.transfer.serving import session

FIRST = weights()
SECOND = stepped(FIRST, 1)
THIRD = stepped(SECOND, 2)


@pytest.fixture
def far(connect):
    return lambda **settings: connect(transport="tcp", **settings)


def offer_step(trainer, model, before=FIRST, after=SECOND):
    trainer.publish(model, "1", before, delta=True).release()
    return trainer.publish(model, "2", after, delta=True)


@pytest.mark.parametrize(("theirs", "ours"), DEVICE_PAIRS)
def test_a_reader_with_the_base_takes_the_delta(connect, far, model, theirs, ours):
    trainer, reader = connect(staging_device=torch_device(theirs)), far()
    into = blank_like(FIRST, torch_device(ours))
    for number, step in enumerate([FIRST, SECOND, THIRD]):
        live = copy_of(step)
        with passing_tensors_on(theirs):
            holding = trainer.publish(model, str(number), live, delta=True)
        live["up"].zero_()  # It implies a copy.
        with holding, passing_tensors_on(ours):
            report = reader.pull(model, str(number), into).report
        assert_same_bytes(into, step)
        assert_was_delta(report) if number else None


def test_the_base_may_be_a_plain_snapshot_and_reach_the_reader_any_way(connect, far, model):
    trainer = connect()
    masters = {name: tensor.float() for name, tensor in FIRST.items()}
    finite = {name: tensor.nan_to_num().bfloat16() for name, tensor in masters.items()}
    trainer.publish(model, "1", finite, copy=True).release()
    after = {name: tensor.nan_to_num().float() for name, tensor in stepped(finite, 1).items()}
    trainer.publish(model, "2", iter(after.items()), dtype=torch.bfloat16, delta=True)
    assert_was_delta(far().pull(model, "2", into := copy_of(finite)).report)
    assert_same_bytes(into, {name: tensor.bfloat16() for name, tensor in after.items()})


def test_every_dtype_and_bit_pattern(connect, far, model):
    kinds = filter(None, (getattr(torch, dtype.name, None) for dtype in DTYPES))
    before = {str(kind): noise((3001,), kind, seed) for seed, kind in enumerate(kinds)}
    before |= {"zeros": torch.zeros(3000), "scalar": torch.tensor(1), "none": torch.zeros(0, 3)}
    before["zeros"][7] = math.nan
    after = stepped(before, 1)
    after["zeros"][5] = -0.0
    after["zeros"].view(torch.int32)[7] += 1  # Another NaN.
    offer_step(connect(), model, before, after)
    assert_was_delta(far().pull(model, "2", into := copy_of(before)).report)
    assert_same_bytes(into, after)


def test_strided_destinations_keep_the_bytes_around_them(connect, far, model):
    (into, parents), (model_views, expected) = views(), views()
    before = {name: noise(view.shape, view.dtype) for name, view in into.items()}
    offer_step(connect(), model, before, after := stepped(before, 1))
    for name in before:
        into[name].view(torch.int16).copy_(before[name].view(torch.int16))
        model_views[name].view(torch.int16).copy_(after[name].view(torch.int16))
    assert_was_delta(far().pull(model, "2", into).report)
    assert_same_bytes(parents, expected)


@pytest.mark.parametrize(("share", "sent"), [(0, 0), (1, nbytes(FIRST))])
def test_a_step_that_changes_nothing_or_everything(connect, far, model, share, sent):
    offer_step(connect(), model, FIRST, after := stepped(FIRST, 1, share))
    into = copy_of(FIRST)
    assert far().pull(model, "2", into).report.wire_bytes == sent
    assert_same_bytes(into, after)


def test_only_the_blocks_that_lack_the_base_come_whole(connect, far, model):
    offer_step(connect(), model)
    into = copy_of(FIRST)
    into["up"].view(torch.int16)[0, 0] += 1
    report = far().pull(model, "2", into).report
    assert_same_bytes(into, SECOND)
    assert BLOCK < report.wire_bytes < BLOCK + 0.02 * report.nbytes


def test_tensors_that_change_shape_come_whole_and_the_rest_as_a_delta(connect, far, model):
    after = {"new": noise((9,)), **SECOND, "norm": noise((11, 7), torch.bfloat16)}
    offer_step(connect(), model, FIRST, after)
    into = blank_like(after) | copy_of({"up": FIRST["up"], "down": FIRST["down"]})
    assert_was_delta(far().pull(model, "2", into).report)
    assert_same_bytes(into, after)


def test_readers_that_cannot_have_the_base_take_whole_blocks(connect, far, model):
    before = {"w": torch.arange(9000.0)}
    offer_step(connect(), model, before, after := stepped(before, 1))
    assert_same_bytes(far().pull(model, "2").tensors, after)
    assert_same_bytes(dict(far().stream(model, "2")), after)
    far().pull(model, "2", into := {"w": before["w"].bfloat16()}, cast=True)
    assert_same_bytes(into, {"w": after["w"].bfloat16()})


@pytest.mark.parametrize(("theirs", "ours"), [((0, 2), (1, 3)), ((1, 2), (0, 3)), ((0, 3), (0, 2))])
def test_across_resharding_and_through_a_relay(connect, far, model, theirs, ours):
    trainers = [connect() for _ in range(theirs[1])]
    for version, step in (("1", FIRST), ("2", SECOND)):
        ranks = [cut(step, *theirs, rank) for rank in range(theirs[1])]
        with published(trainers, model, ranks, version, delta=True):
            for rank in range(ours[1] * (version == "2")):
                assert_was_delta(far().pull(model, "2", into := cut(FIRST, *ours, rank)).report)
                assert_exact(into, SECOND)
    # The trainer has gone, so these come from the first readers, in their layout or in another.
    for into in (cut(FIRST, *ours, 1), cut(FIRST, 1 - ours[0], 2, 0)):
        assert_was_delta(far().pull(model, "2", into).report)
        assert_exact(into, SECOND)


@pytest.mark.parametrize("device", ["cpu", "staged"])
def test_small_tensors_are_compared_in_one_go(connect, far, model, monkeypatch, device):
    before, calls = {str(n): noise((1000 + n,), torch.bfloat16, n) for n in range(300)}, []
    with passing_tensors_on(device):
        offer_step(connect(), model, before, after := stepped(before, 1))
    deal_out = patches._deal_out
    monkeypatch.setattr(patches, "_deal_out", lambda *a: calls.append(a) or deal_out(*a))
    assert_was_delta(far().pull(model, "2", into := copy_of(before)).report, 0.05)
    assert_same_bytes(into, after)
    assert len(calls) == 1


def test_relays_pass_on_the_encoded_form_while_they_read(connect, far, model, monkeypatch):
    before = weights(rows=4000)
    after, made = stepped(before, 1, 0.05), []
    make = snapshots.SnapshotPatches._make
    monkeypatch.setattr(
        snapshots.SnapshotPatches, "_make", lambda *a: made.extend(a[1].tolist()) or make(*a)
    )
    offer_step(connect(name="trainer", max_upload_rate="1MB"), model, before, after)
    readers = [(far(), copy_of(before)) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        reports = list(pool.map(lambda each: each[0].pull(model, "2", each[1]).report, readers))
    for report, (_, into) in zip(reports, readers, strict=True):
        assert_was_delta(report, 0.04)
        assert_same_bytes(into, after)
    assert {source.name for report in reports for source in report.sources} > {"trainer"}
    assert sorted(made) == sorted(set(made)), "a block was encoded twice"


@pytest.mark.own_transport
def test_a_far_reader_goes_round_a_near_one_that_took_whole_blocks(connect, far, model):
    trainers, near, distant = [connect(), connect()], connect(transport="local"), far()
    ours, theirs = blank_like(FIRST), blank_like(FIRST)
    for number, step in enumerate([FIRST, SECOND, THIRD]):
        ranks = [cut(step, 0, 2, 0), cut(step, 0, 2, 1)]
        with published(trainers, model, ranks, str(number), delta=True):
            assert near.pull(model, str(number), theirs).report.wire_bytes == nbytes(step)
            report = distant.pull(model, str(number), ours).report
        assert_same_bytes(ours, step)
        assert_was_delta(report) if number else None


def test_the_link_decides_how_dense_a_delta_may_be(connect, far, model):
    after = stepped(FIRST, 1, 0.4)
    offer_step(connect(), model, FIRST, after)
    assert far().pull(model, "2", copy_of(FIRST), serve=False).report.wire_bytes == nbytes(after)
    offer_step(connect(max_upload_rate="20MB"), model + "slow", FIRST, after)
    assert_was_delta(far().pull(model + "slow", "2", into := copy_of(FIRST)).report, 0.2)
    assert_same_bytes(into, after)


def test_a_link_is_measured_over_all_its_lanes():
    rate = delta_cost.LinkRate()
    for second in range(0, 40, 2):  # Two lanes move 20 MB each in a second, and rest for one.
        rate.begin(second), rate.begin(second)
        rate.end(20_000_000, second + 1), rate.end(20_000_000, second + 1)
    assert rate.value == pytest.approx(40e6, rel=0.05)
    shares = [delta_cost.densest_that_pays(each) for each in (40e6, 1.25e9, 3e9, 12e9)]
    assert shares[0] > 0.5 > shares[1] > 0.1 > shares[2] > 0.01 > shares[3] == 0


def test_a_staged_pull_takes_the_base_from_the_model_or_its_own_buffer(
    connect, far, model, monkeypatch
):
    trainer, reader, into = connect(), far(), copy_of(FIRST)
    trainer.publish(model, "0", FIRST, delta=True).release()
    for number, (before, step) in enumerate([(FIRST, SECOND), (SECOND, THIRD)], 1):
        with trainer.publish(model, str(number), step, delta=True), monkeypatch.context() as patch:
            if number == 2:
                patch.delattr(Slot, "copy_from")
            holding = reader.pull(model, str(number), into, staged=True)
        assert_was_delta(holding.report)
        assert_same_bytes(into, before)
        holding.apply()
        assert_same_bytes(into, step)
    assert_was_delta(far().pull(model, "2", follower := copy_of(SECOND)).report)
    assert_same_bytes(follower, THIRD)


def test_a_model_that_is_offloaded_while_its_staged_pull_waits(connect, far, model, monkeypatch):
    offer_step(connect(), model)
    into, wait = copy_of(FIRST), roster.Roster.await_version

    def offload(*arguments):
        for tensor in into.values():
            tensor.untyped_storage().resize_(0)
        wait(*arguments)

    monkeypatch.setattr(roster.Roster, "await_version", offload)
    holding = far().pull(model, "2", into, staged=True)
    for tensor in into.values():
        tensor.untyped_storage().resize_(tensor.nbytes)
    holding.apply()
    assert_same_bytes(into, SECOND)


def test_a_busy_interpreter_takes_short_turns_only_while_patching(connect, far, model, monkeypatch):
    usual, seen, of = sys.getswitchinterval(), set(), Patches.of
    monkeypatch.setattr(gil, "is_contended", lambda: True)
    monkeypatch.setattr(Patches, "of", lambda *a: seen.add(sys.getswitchinterval()) or of(*a))
    with offer_step(connect(), model):
        assert_was_delta(far().pull(model, "2", into := copy_of(FIRST)).report)
    assert_same_bytes(into, SECOND)
    assert max(seen) < usual == pytest.approx(sys.getswitchinterval(), rel=1e-3)


DAMAGE = {
    "flipped": lambda patch: patch[:-9] + bytes([patch[-9] ^ 4]) + patch[-8:],
    "truncated": lambda patch: patch[: len(patch) // 2],
    "empty": lambda patch: b"",
    "longer than the block": lambda patch: patch + bytes(BLOCK),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "claims a terabyte"])
def test_a_damaged_patch_ends_in_a_whole_block(connect, far, model, monkeypatch, damage):
    offer_step(connect(), model)
    of, head = Patches.of, session.Patches
    if damage in DAMAGE:
        monkeypatch.setattr(Patches, "of", lambda *a: [DAMAGE[damage](p) for p in of(*a)])
    else:

        def boast(lengths, **rest):
            return head(lengths=np.full(len(lengths) // 8, 1 << 40).tobytes(), **rest)

        monkeypatch.setattr(session, "Patches", boast)
    holding = far().pull(model, "2", into := copy_of(FIRST))
    assert_same_bytes(into, SECOND)
    assert holding.report.wire_bytes >= nbytes(SECOND) - FIRST["norm"].nbytes


def test_two_snapshots_take_turns_and_are_freed_with_the_client(server, far, model, monkeypatch):
    slots, init = [], Slot.__init__
    monkeypatch.setattr(Slot, "__init__", lambda s, *a: slots.append(weakref.ref(s)) or init(s, *a))
    reader, into, step, previous = far(), blank_like(FIRST), FIRST, None
    with ww.connect(server) as trainer:
        for number in range(6):
            holding = trainer.publish(model, str(number), step := stepped(step, number), delta=True)
            if previous:
                previous.release()
            reader.pull(model, str(number), into)
            assert_same_bytes(into, step)
            previous = holding
        holding.release()
    gc.collect()
    assert [slot() for slot in slots] == [None, None]


def test_a_base_outlasts_later_steps_until_its_delta_is_read(connect, far, model):
    trainer = connect()
    second = offer_step(trainer, model)
    for number in range(3, 6):
        trainer.publish(model, str(number), weights(number), delta=True).release()
    assert_was_delta(far().pull(model, "2", into := copy_of(FIRST)).report)
    assert raw(into["up"]) == raw(second.tensors["up"]) == raw(SECOND["up"])


def test_a_refused_publish_is_no_base(connect, far, model):
    trainer = connect()
    trainer.publish(model, "1", FIRST, delta=True)
    with pytest.raises(ww.Conflict):
        trainer.publish(model, "1", weights(9), delta=True)
    trainer.publish(model, "2", SECOND, delta=True)
    assert_was_delta(far().pull(model, "2", copy_of(FIRST)).report)
