"""What a trace says of a loader is what really running it does."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import quirks
from tests.support.strategies import shapes
from tests.support.toy_engine import ToyEngine, plainly_loaded, unlike, weights_for
from weightwire.integrations.engine.blueprint import Blueprint
from weightwire.integrations.engine.places import Place, bytes_of, parts_of
from weightwire.integrations.engine.replay import replay
from weightwire.integrations.engine.trace import trace

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
DTYPES = [*FLOATS, *FLOATS, torch.float64, torch.int16]


@st.composite
def views(draw, tensor):
    """One that this tensor has, as a method's name and its arguments."""
    choices = [("unsqueeze", draw(st.integers(0, tensor.ndim))), ("squeeze",), ("detach",)]
    if tensor.ndim:
        dim = draw(st.integers(0, tensor.ndim - 1))
        size = tensor.shape[dim]
        start, step = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
        factor = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
        choices += [
            ("narrow", dim, start, draw(st.integers(1, size - start))),
            ("__getitem__", (*[slice(None)] * dim, slice(start, None, step))),
            ("select", dim, start),
            ("unflatten", dim, (factor, size // factor)),
            ("permute", draw(st.permutations(range(tensor.ndim)))),
        ] * 2
        choices += [("flatten", dim)] * 2 * tensor.is_contiguous()
    return draw(st.sampled_from(choices))


@st.composite
def any_steps(draw, tensor):
    others = [
        ("to", draw(st.sampled_from(DTYPES))),
        ("to", "cpu"),
        ("contiguous",),
        ("clone",),
        ("reshape", -1),
        ("expand", 2, *tensor.shape),
        *([("diagonal",)] if tensor.ndim > 1 else []),
        *([("unfold", 0, 2, 1)] if tensor.ndim and len(tensor) > 1 else []),
    ]
    computing = [("neg",), ("_neg_view",)]
    computing += [("view", torch.int16)] * (tensor.dtype == torch.half and not tensor.is_neg())
    return draw(views(tensor) | st.sampled_from(others * 3 + computing))


def run(steps, tensor):
    for name, *args in steps:
        tensor = tensor._neg_view() if name == "_neg_view" else getattr(tensor, name)(*args)
    return tensor


def chain(data, tensor, strategy):
    steps = []
    for _ in range(data.draw(st.integers(0, 5))):
        steps.append(data.draw(strategy(run(steps, tensor))))
    return steps


@st.composite
def targets(draw, shape):
    """A parameter's shape, and the steps to a view of it that has this one."""
    order = draw(st.permutations(range(len(shape))))
    margins = [draw(st.integers(0, 1)) for _ in shape]
    whole = [shape[dim] + 2 * margins[dim] for dim in order]
    inner = tuple(slice(margin, margin + n) for margin, n in zip(margins, shape, strict=True))
    return whole, [("permute", [order.index(d) for d in range(len(shape))]), ("__getitem__", inner)]


def land(parts, whole, blocks):
    """As a pull does."""
    for place, corner in parts:
        box = tuple(slice(at, at + n) for at, n in zip(corner, place.shape, strict=True))
        assert whole[box].shape == place.shape
        place.over(blocks[place.block]).copy_(whole[box])


def loaded_by_plan(engine, weights):
    catalog = {n: (tuple(t.shape), str(t.dtype).partition(".")[2]) for n, t in weights.items()}
    plan = trace(engine, blueprint := Blueprint(engine), catalog)
    plan.zero_padding(blocks := blueprint.live_blocks())
    for name, parts in plan.direct.items():
        land(parts, weights[name], blocks)
    if plan.replays:
        replay(engine, plan, ((name, weights[name].clone()) for name in plan.streamed))
    return plan


@given(shapes, st.data())
def test_parts_write_what_a_copy_between_two_views_does(shape, data):
    whole = torch.arange(1, math.prod(shape) + 1).view(shape)
    source = run(chain(data, whole, views), whole)
    size, steps = data.draw(targets(source.shape))
    expected, ours = torch.zeros(size, dtype=torch.int64), torch.zeros(size, dtype=torch.int64)
    run(steps, expected).copy_(source)
    parts = parts_of(Place.of(0, run(steps, ours)), Place.of(0, source), shape)
    if parts is not None:
        land(parts, whole, [bytes_of(ours)])
        assert torch.equal(ours, expected)
        assert sum(part.place.nbytes for part in parts) == source.nbytes


@given(shapes, st.data())
def test_a_box_in_any_order_of_dimensions_is_one_part(shape, data):
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    box = torch.empty(shape)[tuple(slice(start, None) for start in starts)]
    source = box.permute(data.draw(st.permutations(range(len(shape)))))
    (part,) = parts_of(Place.of(0, torch.empty(source.shape)), Place.of(0, source), shape)
    assert (part.corner, part.place.shape) == (tuple(starts), box.shape)


@pytest.mark.parametrize(("source", "target"), [((1, 4), (4,)), ((4,), (4, 1)), ((2, 3), (3, 2))])
def test_a_copy_that_torch_refuses_has_no_parts(source, target):
    places = (Place.of(0, torch.empty(shape)) for shape in (target, source))
    assert parts_of(*places, source) is None


@given(shapes, st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.booleans(), st.data())
def test_any_loader_gives_the_bytes_that_running_it_does(shape, dtype, own, is_inference, data):
    weight = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)
    reading = chain(data, weight, any_steps)
    size, writing = data.draw(targets(run(reading, weight).shape))
    before, after = (data.draw(st.sampled_from(["", "", "zero_", "neg_"])) for _ in range(2))

    class Drawn(quirks.Layer, listed=False):
        def build(self):
            self.weight = quirks.unset(*size, dtype=own)

        def load(self, name, tensor):
            before and getattr(self.weight.data, before)()
            run(writing, self.weight.data).copy_(run(reading, tensor))
            after and getattr(self.weight.data, after)()

    weights, engine = {"layers.0.weight": weight}, ToyEngine([Drawn])
    with torch.inference_mode(is_inference):
        assert not loaded_by_plan(engine, weights).failure or ("view", torch.int16) in reading
    assert not unlike(engine.model, plainly_loaded([Drawn], weights))


def test_a_view_of_another_dtype_is_streamed():
    class Rotations(quirks.Layer, listed=False):
        shapes = (("weight", (4, 2)),)

        def load(self, name, tensor):
            super().load(name, torch.view_as_real(tensor)[4:])

    weights, engine = (
        {"layers.0.weight": torch.randn(8, dtype=torch.cfloat)},
        ToyEngine([Rotations]),
    )
    assert loaded_by_plan(engine, weights).streamed
    assert not unlike(engine.model, plainly_loaded([Rotations], weights))


@pytest.mark.parametrize("kind", [*quirks.ALL, quirks.HoldsItsParameter])
def test_a_trace_leaves_a_running_model_as_it_is(kind):
    engine, weights = ToyEngine([kind]), weights_for([kind], 0)
    blueprint = Blueprint(engine)
    engine.model.materialize()
    engine.load_weights((name, weights[name].clone()) for name in sorted(weights))
    engine.process()
    catalog = {n: (tuple(t.shape), str(t.dtype).partition(".")[2]) for n, t in weights.items()}
    trace(engine, blueprint, catalog)
    assert not unlike(engine.model, plainly_loaded([kind], weights))
