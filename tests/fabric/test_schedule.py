"""The queue by itself, and then whole swarms of queues in the simulator."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tests.support.strategies  # noqa: F401
from benchmarks.swarm.simulator import Host, Simulation, fan_out
from weightwire.fabric.schedule import Schedule
from weightwire.layout.blocks import BATCH_BLOCKS, BLOCK_BYTES


@given(st.lists(st.integers(1, BLOCK_BYTES), min_size=1, max_size=60), st.randoms(), st.data())
def test_every_block_is_delivered_once_whatever_its_sources_do(lengths, random, data):
    lengths, order = (
        np.array(lengths),
        np.array(sorted(data.draw(st.sets(st.integers(0, len(lengths) - 1), min_size=1)))),
    )
    schedule, now = Schedule(order, lengths[order]), 0.0
    serves, held, delivered = {}, [], []

    def take(source):
        if claim := schedule.take(source, now):
            taken = [block for other in held for block in other.parcels] + delivered
            free = [block for block in order if serves[source][block] and block not in taken]
            assert claim.parcels.tolist() == free[: len(claim.parcels)]
            assert 0 < claim.nbytes == lengths[claim.parcels].sum() <= 4 * BLOCK_BYTES
            held.append(claim)
        return claim

    def finish(claim):
        schedule.finish(claim, now)
        delivered.extend(claim.parcels.tolist())

    def add(source, share):
        serves[source] = np.array([random.random() < share for _ in lengths])
        schedule.add(source, np.flatnonzero(serves[source]), 4 * BLOCK_BYTES)

    for step in range(80):
        now, action = now + random.random() / 100, random.randrange(8)
        if action == 0 or not serves:
            add(str(step), 0.6)
        elif action == 1:
            del serves[dead := random.choice(sorted(serves))]
            for claim in held:
                if claim.source == dead:
                    schedule.give_back(claim)
            held = [claim for claim in held if claim.source != dead]
            schedule.remove(dead)
        elif action < 5 or not held:
            take(random.choice(sorted(serves)))
        else:
            (schedule.give_back if action == 5 else finish)(held.pop(random.randrange(len(held))))
    add("whole", 2)
    while take("whole") or held:
        finish(held.pop())
    assert (sorted(delivered), schedule.missing_bytes) == (order.tolist(), 0)


def test_a_source_that_says_not_yet_leaves_those_blocks_to_another():
    schedule = Schedule(np.arange(4), np.full(4, BLOCK_BYTES))
    schedule.add("relay", np.arange(4), BLOCK_BYTES)
    schedule.decline(schedule.take("relay", 0), 1)
    claim = schedule.take("relay", 1)  # With nobody else, it asks again at once.
    schedule.add("other", np.arange(4), BLOCK_BYTES)
    schedule.finish(schedule.take("other", 1), 1.5)
    schedule.decline(claim, 2)
    assert (schedule.take("relay", 2), schedule.front_bytes) == (None, 0)
    schedule.finish(schedule.take("other", 2), 2)
    assert schedule.front_bytes == 2 * BLOCK_BYTES
    assert schedule.take("relay", 2.001 + schedule.rest_left("relay", 2)).parcels.tolist() == [2]


def piece_sizes(bytes_per_second, latency=0.0, relayed=False, lengths=BLOCK_BYTES):
    schedule, now, sizes = Schedule(np.arange(20_000), np.full(20_000, lengths)), 0.0, []
    schedule.add("a", np.arange(20_000), 32 << 20)
    schedule.tune("a", 1, latency)
    schedule.relayed = relayed
    while claim := schedule.take("a", now):
        now += claim.nbytes / bytes_per_second
        schedule.finish(claim, now)
        sizes.append(len(claim.parcels))
    return sizes


def test_pieces_follow_the_rate_and_grow_with_the_round_trip():
    def usual(*arguments, **options):
        return np.median(piece_sizes(*arguments, **options))

    assert usual(1e6, relayed=True) == 1
    assert usual(1e7, relayed=True) < usual(1e7) < usual(1e7, latency=0.1) < usual(1e10) == 64
    assert max(piece_sizes(1e10, lengths=16)) == BATCH_BLOCKS


BLOCKS = np.full(24, BLOCK_BYTES)
_moments = st.integers(0, 300).map(lambda milliseconds: milliseconds / 1000)
_readers = st.tuples(
    st.sampled_from([100, 1000]),
    st.sampled_from("ab"),
    _moments,
    st.just(math.inf) | _moments,
    st.booleans(),
)


@settings(max_examples=60)
@given(st.lists(_readers, min_size=1, max_size=10), _moments)
def test_survivors_get_every_block_once_under_any_joins_and_deaths(readers, spare_dies_at):
    hosts = [Host("source", 1000, "a"), Host("spare", 1000, "b", dies_at=spare_dies_at)]
    hosts += [Host(str(n), *details) for n, details in enumerate(readers)]
    outcome = Simulation(hosts, BLOCKS).run(limit=60)
    for host in hosts[2:]:
        arrivals = outcome.arrivals[host.name]
        assert arrivals.max() <= 1
        if host.dies_at == math.inf:
            assert host.name in outcome.finished_at
            assert arrivals.all()


MODEL = np.full(512, BLOCK_BYTES)


@pytest.fixture(scope="module")
def one_copy():
    return fan_out(1, 500, MODEL).seconds


def test_the_simulator_gives_one_reader_its_links_rate(one_copy):
    assert one_copy == pytest.approx(MODEL.sum() * 8 / 478e6, rel=0.02)


def test_a_simulated_link_sends_its_burst_at_once_and_then_keeps_its_rate(one_copy):
    seconds = fan_out(1, 500, MODEL, burst_bytes=MODEL.sum() / 4).seconds
    assert seconds == pytest.approx(one_copy * 3 / 4, rel=0.03)


def test_simulated_relays_that_are_well_are_not_bypassed(one_copy):
    outcome = fan_out(8, 500, MODEL, racks=2)
    assert outcome.seconds < 1.25 * one_copy
    assert sum(outcome.uplink_bytes.values()) < 1.05 * MODEL.sum()


@pytest.mark.parametrize("mbit", [2, 20])
@pytest.mark.parametrize("slow", [{0}, {2}, {1, 2}])
def test_simulated_slow_relays_are_bypassed(one_copy, slow, mbit):
    readers = [Host(str(n), mbit if n in slow else 500, joins_at=n / 100) for n in range(6)]
    outcome = Simulation([Host("source", 500), *readers], MODEL).run(limit=1.5 * one_copy)
    assert outcome.finished_at.keys() == {str(n) for n in range(6) if n not in slow}


def test_where_every_simulated_link_is_slow_nobody_is_bypassed():
    """One more reader on any link would double the time."""
    assert fan_out(5, 20, MODEL[:64]).seconds < 1.6 * fan_out(1, 20, MODEL[:64]).seconds


def test_behind_a_slow_simulated_source_nobody_is_bypassed(one_copy):
    readers = [Host(str(n), 5000, joins_at=n / 100) for n in range(5)]
    assert Simulation([Host("source", 500), *readers], MODEL).run().seconds < 1.1 * one_copy


def test_a_faster_simulated_source_does_more(one_copy):
    hosts = [Host("slow", 100), Host("fast", 400), Host("reader", 5000, joins_at=0)]
    assert Simulation(hosts, MODEL).run().seconds < 1.05 * one_copy
