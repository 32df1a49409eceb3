import itertools
import threading

import pytest
import torch
from safetensors.torch import save_file

import weightwire as ww
from tests.support import layouts
from tests.support.layouts import assert_same_bytes, plain
from tests.support.sharding import indexed, part, published
from tests.support.waiting import eventually
from weightwire.telemetry import progress_listener

LAYERS = [f"model.layers.{n}.w" for n in range(12)]
WHOLE = indexed(
    {"model.embed.weight": (3000, 500), **dict.fromkeys(LAYERS, (5, 200, 130)), "model.norm": (7,)}
)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("buffer_bytes", ["1MiB", "5MB", "256MiB"])
def test_values_are_kept_and_in_layer_order_whatever_the_buffer(
    connect, model, transport, buffer_bytes, device
):
    states = [
        {n: part(WHOLE[n], (-1, 3, r)) for n in sorted(WHOLE, reverse=True)} for r in range(3)
    ]
    reader = connect(transport=transport, buffer_bytes=buffer_bytes)
    with published(connect(transport=transport), model, states):
        items = list(reader.stream(model, "1", device=device))
    assert [name for name, _ in items] == list(WHOLE)
    assert_same_bytes(dict(items), WHOLE)
    assert {tensor.device.type for _, tensor in items} == {device}
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for _, tensor in items)


def test_any_dtype_or_shape_from_storage_or_a_peer(connect, model, tmp_path):
    client = connect(buffer_bytes="1MiB")
    client.publish(model, "1", layouts.oddities())
    assert_same_bytes(dict(client.stream(model, "1")), layouts.oddities())
    save_file(WHOLE, tmp_path / "model.safetensors")
    info = client.resolve(tmp_path)
    assert_same_bytes(dict(client.stream(info.model, info.version)), WHOLE)


def test_a_tied_tensor_travels_once_and_each_name_is_the_callers_to_change(connect, model, caplog):
    connect().publish(model, "1", layouts.tied())
    seen = {}
    with caplog.at_level("INFO", "weightwire"):
        for name, tensor in connect().stream(model, "1"):
            seen[name] = tensor.clone()
            tensor.zero_()
    assert_same_bytes(seen, layouts.tied())
    assert caplog.records[-1].weightwire["wire_bytes"] == 4 * (3000 * 100 + 100)


def test_names_choose_the_tensors(connect, model):
    client = connect()
    client.publish(model, "1", WHOLE)
    chosen = dict(client.stream(model, "1", iter([LAYERS[10], LAYERS[2], LAYERS[10]])))
    assert_same_bytes(chosen, {name: WHOLE[name] for name in chosen})
    assert list(chosen) == [LAYERS[2], LAYERS[10]]
    assert not list(client.stream(model, "1", []))
    with pytest.raises(ww.LayoutMismatch, match="There is no 'absent'"):
        next(client.stream(model, "1", [LAYERS[0], "absent"]))
    with pytest.raises(ww.NotFound):
        next(client.stream(model, "2", timeout=0))


@pytest.mark.parametrize(
    "options",
    [{"names": "w"}, {"names": [1]}, {"names": 1}, {"device": "tpu"}, {"device": "cuda:99"}],
)
def test_bad_arguments_are_refused_at_the_call(connect, model, options):
    with pytest.raises(ww.InvalidInput, match=next(iter(options))):
        connect().stream(model, "1", **options)


def test_it_reads_ahead_but_no_further_than_its_buffer(connect, model, monkeypatch):
    from weightwire.memory import fresh

    made, make = [], fresh.new_tensor
    monkeypatch.setattr(fresh, "new_tensor", lambda *given: made.append(1) or make(*given))
    connect().publish(model, "1", plain())
    for count, _ in enumerate(connect(buffer_bytes="16MiB").stream(model, "1"), start=1):
        assert min(count + 2, 16) <= len(made) <= count + 3


def test_it_stays_with_the_version_that_it_began(connect, model):
    client, first = connect(buffer_bytes="1MiB"), connect().publish(model, "1", plain(1))
    stream = client.stream(model, "1", timeout=1)
    seen = dict([next(stream)])
    first.release(timeout=0)
    client.retire(model, "1")
    client.publish(model, "1", plain(2))
    with pytest.raises(ww.TransferFailed) as failure:
        seen.update(stream)
    assert failure.value.dirty
    assert_same_bytes(seen, {name: plain(1)[name] for name in seen})


def test_it_goes_on_from_another_layout_when_its_source_goes(connect, model):
    first = connect().publish(model, "1", WHOLE)
    stream = connect(buffer_bytes="1MiB").stream(model, "1")
    seen = dict([next(stream)])
    for rank in range(2):
        connect().pull(
            model, "1", {n: part(torch.zeros_like(t), (0, 2, rank)) for n, t in WHOLE.items()}
        )
    first.release(timeout=0)
    assert_same_bytes(seen | dict(stream), WHOLE)


def test_a_stream_that_is_dropped_lets_go_and_does_not_count(connect, model):
    holding = connect().publish(model, "1", plain())
    stream = connect(buffer_bytes="1MiB").stream(model, "1")
    next(stream)
    assert holding._offer.pulls == 1
    del stream
    eventually(lambda: not holding._offer.pulls)
    eventually(lambda: "weightwire-ahead" not in [thread.name for thread in threading.enumerate()])
    holding.wait_for_readers()
    with pytest.raises(ww.Unavailable, match="read by 0 of 1"):
        holding.wait_for_readers(1, timeout=0)


def test_a_stream_may_be_collected_on_its_own_threads(connect, model):
    holding, streams, yielded = connect().publish(model, "1", plain()), [], threading.Event()
    pieces = itertools.count()

    def drop_in_the_second_batch(done, total):
        if done == total and next(pieces) == 1 and yielded.wait(20):
            streams.clear()

    previous = progress_listener.set(drop_in_the_second_batch)
    streams.append(connect(buffer_bytes="8MiB").stream(model, "1"))
    next(streams[0])
    progress_listener.reset(previous)
    yielded.set()
    eventually(lambda: not streams and not holding._offer.pulls)
