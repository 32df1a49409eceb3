import random

import numpy as np
import pytest

from tests.support.swarms import holder, reader
from weightwire.fabric.storage_connections import ConnectionTuner
from weightwire.fabric.storage_sharing import (
    MAX_HELPERS,
    all_have_come,
    choose_helpers,
    heads_overlap,
    owners_of,
)
from weightwire.fabric.swarm import seated


def member(key, host="", nbytes=1000, manifest=b"", follows=None, helps=True):
    listing = reader(f"r{key}", manifest=manifest)
    listing.network, listing.nbytes, listing.reading.reads_for_others = host, nbytes, helps
    return seated(listing, [key], {follows: 4} if follows else {})


def test_all_choose_one_helpers_which_spans_the_hosts():
    members = [member(key, f"host{key // 8}") for key in range(24)] + [member(99, "x", helps=False)]
    helpers = choose_helpers(members)
    assert len(helpers) == MAX_HELPERS
    assert [each.id for each in helpers[:4]] == ["r0", "r8", "r16", "r1"]
    for seed in range(20):
        assert choose_helpers(random.Random(seed).sample(members, len(members))) == helpers


def test_ranks_add_up_to_one_copy_and_their_followers_do_not_count():
    ranks = [member(n, nbytes=255, manifest=bytes([n])) for n in range(4)]
    followers = [member(9 + n, nbytes=255, manifest=b"\0", follows="r0") for n in range(3)]
    assert not heads_overlap(ranks + followers, 1000)
    assert heads_overlap([*ranks, member(20, nbytes=0)], 1000)
    assert all_have_come(ranks, 1000)
    assert not all_have_come(ranks[:3] + followers, 1000)
    assert all_have_come([ranks[0], holder("whole")], 1000)


@pytest.mark.parametrize("count", [2, 3, 4, 8])
def test_owners_get_even_shares_however_the_layers_repeat(count):
    for period in range(1, 20):
        shares = np.bincount(owners_of(np.arange(400) * period + 3, count), minlength=count)
        assert len(shares) == count
        assert shares.max() < 1.2 * shares.mean()


def scales_under(rate_of, seconds=120):
    """The scale at each piece, where so many connections together reach `rate_of` them."""
    tuner, now, scales = ConnectionTuner(), 0.0, []
    while now < seconds:
        lanes = min(16 * tuner.scale, 72)
        tuner.runs(lanes, lanes < 72)
        tuner.heard(1 << 19, now := now + (1 << 19) / rate_of(lanes))
        scales.append(tuner.scale)
    return scales


def test_connections_grow_only_while_that_helps():
    assert min(scales_under(lambda lanes: lanes * 1e6)[1000:]) >= 4
    assert np.mean(np.equal(scales_under(lambda lanes: 25e6), 1)) > 0.85
    assert np.median(scales_under(lambda lanes: min(lanes, 32) * 1e6)) == 2
