"""A wall clock for the coordinator's rules and its store, which a test moves on."""

import time
from types import SimpleNamespace

from weightwire.coordinator.stores import sqlite
from weightwire.modelexpress.server import keeping


class Clock:
    def __init__(self, monkeypatch):
        self.ms = time.time_ns() // 10**6
        fake = SimpleNamespace(time=lambda: self.ms / 1000, time_ns=lambda: self.ms * 10**6)
        for module in sqlite, keeping:
            monkeypatch.setattr(module, "time", fake)

    def advance(self, seconds):
        self.ms += round(1000 * seconds)
