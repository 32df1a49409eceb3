from types import SimpleNamespace

import pytest

from weightwire.coordinator.directory import pace


@pytest.mark.parametrize(("clients", "seconds"), [(10, 6), (2000, 10), (5000, 12)])
def test_a_larger_fleet_beats_less_often_but_twice_in_every_lease(monkeypatch, clients, seconds):
    now = 0
    monkeypatch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now))
    beats = pace.Pace(24)
    while now < 30:
        now += beats.seconds / clients
        beats.note_beat()
    assert beats.seconds == pytest.approx(seconds, rel=0.01)
