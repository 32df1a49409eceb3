"""The default store: SQLite, in memory or in one file."""

import logging
import os
import random
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from weightwire.coordinator.stores.base import ABSENT, Entry, StoreError
from weightwire.coordinator.stores.watches import Watches
from weightwire.errors import InvalidInput

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

_APPLICATION_ID = 0x57574952  # "WWIR"
_SWEEP_SECONDS = 0.25
_LOCK_SECONDS = 0.5
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    key TEXT PRIMARY KEY, value BLOB NOT NULL, revision INTEGER NOT NULL, expires REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_SELECT = "SELECT key, value, revision FROM entries WHERE expires > ? AND "


class SqliteStore:
    def __init__(self, path: str) -> None:
        self._db = _open(os.path.expanduser(path))
        self._lock = threading.Lock()
        watches = Watches()
        self.watch, self._wake = watches.watch, watches.wake
        self._closed = threading.Event()
        seen = self._db.execute("PRAGMA data_version").fetchone()
        self._sweeper = threading.Thread(
            target=self._sweep, args=seen, name="weightwire-store", daemon=True
        )
        self._sweeper.start()

    @property
    def loose(self) -> "SqliteStore":
        return self

    def get(self, key: str) -> Entry | None:
        with self._database() as db:
            row = db.execute(_SELECT + "key = ?", (time.time(), key)).fetchone()
        return None if row is None else Entry(*row)

    def list(self, prefix: str) -> Sequence[Entry]:
        with self._database() as db:
            bounds = (time.time(), prefix, prefix + "\U0010ffff")
            rows = db.execute(_SELECT + "key >= ? AND key < ? ORDER BY key", bounds).fetchall()
        return [Entry(*row) for row in rows]

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        with self._database() as db, db:
            db.execute("BEGIN IMMEDIATE")
            row = db.execute(_SELECT + "key = ?", (time.time(), key)).fetchone()
            if revision not in (None, ABSENT if row is None else row[2]):
                return False
            if value is None:
                db.execute("DELETE FROM entries WHERE key = ?", (key,))
            else:
                # Random, so that a key that was deleted and written again never repeats one.
                entry = (key, value, random.SystemRandom().randrange(1, 2**63), time.time() + ttl)
                db.execute("REPLACE INTO entries VALUES (?, ?, ?, ?)", entry)
        self._wake(key)
        return True

    def renew(self, key: str, ttl: float) -> bool:
        with self._database() as db:
            now = time.time()
            update = "UPDATE entries SET expires = ? WHERE key = ? AND expires > ?"
            return db.execute(update, (now + ttl, key, now)).rowcount > 0

    def close(self) -> None:
        self._closed.set()
        self._sweeper.join()
        with self._lock:
            self._db.close()
        self._wake(None)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._db
            except sqlite3.Error as error:
                raise StoreError(f"SQLite says: {error}") from error

    def _sweep(self, seen: int) -> None:
        """Reads already skip what has expired. This frees it, and tells those who watch."""
        failing = False
        while not self._closed.wait(_SWEEP_SECONDS):
            try:
                with self._database() as db:
                    now = (time.time(),)
                    keys = db.execute("SELECT key FROM entries WHERE expires <= ?", now).fetchall()
                    if keys:
                        db.execute("DELETE FROM entries WHERE expires <= ?", now)
                    (written_by_others,) = db.execute("PRAGMA data_version").fetchone()
            except StoreError as error:
                if not failing:
                    log.error("The store is failing: %s", error)
                failing = True
                continue
            for (key,) in keys if written_by_others == seen else [(None,)]:
                self._wake(key)
            failing, seen = False, written_by_others


def _open(path: str) -> sqlite3.Connection:
    db = None
    try:
        db = sqlite3.connect(
            path or ":memory:", _LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        (owner,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if owner != _APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it belongs to another program")
        if version > FORMAT_VERSION:
            raise sqlite3.DatabaseError(f"a later weightwire wrote it, in format {version}")
        # Holders announce themselves again, so the last commits need not survive a power cut.
        db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + _SCHEMA)
    except sqlite3.Error as error:
        if db is not None:
            db.close()
        raise InvalidInput(
            f"The store {path!r} cannot be opened ({error}): name another file, in a folder "
            "that exists"
        ) from None
    return db
