from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tests.support.strategies  # noqa: F401
from weightwire.transport import throttle

RATE = 1_000_000


@given(st.lists(st.lists(st.integers(1, 90_000), min_size=1, max_size=5), min_size=1, max_size=3))
def test_all_connections_together_keep_to_the_rate_and_send_every_byte_in_order(pieces):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    tables = [np.array([(n << 20, size) for n, size in enumerate(piece)]) for piece in pieces]
    sent, total = [[] for _ in pieces], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(throttle, "time", clock)
        turns = list(zip(map(throttle.Throttle(RATE).pace, tables), sent, strict=True))
        while turns:
            parts, log = turns.pop(0)
            if (part := next(parts, None)) is not None:
                log.extend(part.tolist())
                total += part[:, 1].sum()
                assert total <= RATE * (clock.now - 100 + 0.0201)
                turns.append((parts, log))
    assert total >= RATE * (clock.now - 100)

    def addresses(runs):
        return np.concatenate([np.arange(start, start + size) for start, size in runs])

    for table, log in zip(tables, sent, strict=True):
        assert np.array_equal(addresses(table), addresses(log))
