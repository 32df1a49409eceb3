"""`cast=True`."""

import pytest
import torch
from safetensors.torch import save_file

import weightwire as ww
from tests.support import layouts
from tests.support.devices import DEVICE_PAIRS, DEVICES, passing_tensors_on, torch_device
from tests.support.layouts import assert_same_bytes, blank_like, noise, untouched
from tests.support.sharding import assert_holds, blanked, part, published
from tests.support.waiting import after_first_piece

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def values(shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def as_dtype(tensors, dtype):
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


@pytest.mark.parametrize(("theirs", "ours"), DEVICE_PAIRS)
def test_every_pair_of_floats_beside_tensors_that_need_no_cast(
    connect, model, transport, theirs, ours
):
    source = {f"{a}>{b}": values((701, 403)).to(a) for a in FLOATS for b in FLOATS}
    expected = {f"{a}>{b}": source[f"{a}>{b}"].to(b) for a in FLOATS for b in FLOATS}
    for tensors in (source, expected):
        tensors |= {"ids": noise((7,), torch.int64), "fp8": noise((5, 3), torch.float8_e5m2)}
    with passing_tensors_on(theirs):
        given = {name: tensor.to(torch_device(theirs)) for name, tensor in source.items()}
        connect(transport=transport).publish(model, "1", given)
    into = blank_like(expected, torch_device(ours))
    with passing_tensors_on(ours):
        reader = connect(transport=transport, buffer_bytes="8MiB")
        report = reader.pull(model, "1", into, cast=True).report
    assert_same_bytes(into, expected)
    assert report.wire_bytes == sum(tensor.nbytes for tensor in source.values())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("theirs", "ours"), [FLOATS[::2], FLOATS[::-2]])
def test_views_are_cast_in_place_from_shards(connect, model, theirs, ours, device):
    (into, parents), (expected, their_parents) = (
        layouts.views(torch_device(device), ours) for _ in "12"
    )
    whole = {name: values(view.shape).to(theirs) for name, view in into.items()}
    states = [{n: part(t, (-1, 3, r)) if t.ndim else t for n, t in whole.items()} for r in range(3)]
    with published(connect(), model, states), passing_tensors_on(device):
        connect().pull(model, "1", into, cast=True)
    for name, view in expected.items():
        view.copy_(whole[name])
    assert_same_bytes(parents, their_parents)


@pytest.mark.parametrize(
    ("theirs", "ours", "cast", "story"),
    [
        (torch.float32, torch.bfloat16, False, "`cast=True` converts"),
        (torch.float32, torch.int32, True, "only among"),
        (torch.float8_e4m3fn, torch.bfloat16, True, "only among"),
        (torch.float64, torch.float32, True, "only among"),
    ],
)
def test_other_dtypes_are_refused(connect, model, theirs, ours, cast, story):
    connect().publish(model, "1", {"w": noise((8,), theirs)})
    into = blank_like({"w": noise((8,), ours)})
    with pytest.raises(ww.LayoutMismatch, match=f"'w' is .*{story}"):
        connect().pull(model, "1", into, cast=cast)
    assert untouched(into)


def test_a_holder_that_cast_serves_only_the_same_cast(connect, model):
    whole = {"w": values((900, 700))}
    with connect().publish(model, "1", whole):
        connect().pull(model, "1", blank_like(as_dtype(whole, torch.bfloat16)), cast=True)
    for dtype in (torch.float32, torch.float16):
        into = blank_like(as_dtype(whole, dtype))
        with pytest.raises(ww.Unavailable):
            connect().pull(model, "1", into, cast=True, timeout=0.2)
        assert untouched(into)
    half = blanked({"w": part(whole["w"].bfloat16(), (1, 2, 1))})
    report = connect().pull(model, "1", half, cast=True).report
    assert_holds(half, whole)
    assert report.wire_bytes == report.nbytes


def test_a_reader_goes_on_from_the_original_when_a_cast_copy_goes(connect, model):
    whole = {f"w{n}": values((1000, 1000), n) for n in range(8)}
    expected = as_dtype(whole, torch.bfloat16)
    with connect().publish(model, "1", whole):
        slow = connect(transport="tcp", max_upload_rate="20MB")
        copy = slow.pull(model, "1", blank_like(expected), cast=True)

    def swap():
        connect().publish(model, "1", whole)
        copy.release(timeout=0)

    with after_first_piece(swap):
        report = (
            connect(transport="tcp")
            .pull(model, "1", into := blank_like(expected), cast=True)
            .report
        )
    assert_same_bytes(into, expected)
    assert report.nbytes < report.wire_bytes < 2 * report.nbytes


def test_a_checkpoint_is_cast_as_it_loads_and_its_ties_hold(connect, tmp_path):
    embed = values((600, 500))
    save_file({"embed": embed, "head": embed.clone()}, tmp_path / "model.safetensors")
    into = dict.fromkeys(["embed", "head"], torch.zeros_like(embed, dtype=torch.float16))
    connect().load(tmp_path, into, cast=True)
    assert torch.equal(into["head"], embed.half())
