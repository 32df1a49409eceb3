"""A store in one SQLite file."""

import logging
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Sequence
from typing import Any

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
_RENEW = "UPDATE entries SET expires = ? WHERE key = ? AND expires > ?"
# These take the key, the revision that is expected, the time, and then what to write.
_DELETE = "DELETE FROM entries WHERE key = ?1 AND (?2 IS NULL OR revision = ?2 AND expires > ?3)"
_SET = "SET value = ?4, revision = ?5, expires = ?6"
_UPDATE = f"UPDATE entries {_SET} WHERE key = ?1 AND revision = ?2 AND expires > ?3"
_INSERT = (
    "INSERT INTO entries VALUES (?1, ?4, ?5, ?6) "
    f"ON CONFLICT (key) DO UPDATE {_SET} WHERE ?2 IS NULL OR expires <= ?3"
)


class SqliteStore:
    lost_at = float("-inf")  # Its content is lost only together with its coordinators.

    def __init__(self, path: str) -> None:
        self._db = _open(os.path.expanduser(path))
        self._lock, self._refusal = threading.Lock(), ""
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
        rows = self._run(_SELECT + "key = ?", time.time(), key)[0]
        return Entry(*rows[0]) if rows else None

    def list(self, prefix: str) -> Sequence[Entry]:
        bounds = (time.time(), prefix, prefix + "\U0010ffff")
        rows = self._run(_SELECT + "key >= ? AND key < ? ORDER BY key", *bounds)[0]
        return list(map(Entry._make, rows))

    def swap(self, key: str, revision: int | None, value: bytes | None, ttl: float = 0) -> bool:
        now = time.time()
        if value is None:
            if revision == ABSENT:
                return self.get(key) is None
            is_done = self._run(_DELETE, key, revision, now)[1]
        else:
            # Random, so that a key that was deleted and written again never repeats one.
            entry = (key, revision, now, value, secrets.randbits(62) + 1, now + ttl)
            is_done = self._run(_UPDATE if revision else _INSERT, *entry)[1]
        if is_done:
            self._wake(key)
        return is_done or revision is None

    def renew(self, key: str, ttl: float) -> bool:
        now = time.time()
        return self._run(_RENEW, now + ttl, key, now)[1]

    def close(self) -> None:
        self._closed.set()
        self._sweeper.join()
        with self._lock:
            self._db.close()
        self._wake(None)

    def _run(self, statement: str, *parameters: object) -> tuple[Sequence[Any], bool]:
        """A transaction of its own. Returns its rows, and whether it changed any."""
        with self._lock:
            if self._refusal:
                raise StoreError(self._refusal)
            try:
                cursor = self._db.execute(statement, parameters)
                return cursor.fetchall(), cursor.rowcount > 0
            except sqlite3.Error as error:
                raise StoreError(f"SQLite says: {error}") from error

    def _sweep(self, seen: int) -> None:
        """Reads already skip what has expired. This frees it, and tells those who watch."""
        failing = False
        while not self._closed.wait(_SWEEP_SECONDS):
            try:
                ((written_by_others,),) = self._run("PRAGMA data_version")[0]
                if written_by_others != seen:
                    self._refusal = _later_format(self._run("PRAGMA user_version")[0][0][0])
                now = time.time()
                if keys := self._run("SELECT key FROM entries WHERE expires <= ?", now)[0]:
                    self._run("DELETE FROM entries WHERE expires <= ?", now)
            except StoreError as error:
                if not failing:
                    log.error("The store is failing: %s", error)
                failing = True
                continue
            for (key,) in keys if written_by_others == seen else [(None,)]:
                self._wake(key)
            failing, seen = False, written_by_others


def _later_format(version: int) -> str:
    if version <= FORMAT_VERSION:
        return ""
    return (
        f"a later weightwire wrote it, in format {version}: upgrade this coordinator, or give it a "
        "store of its own"
    )


def _open(path: str) -> sqlite3.Connection:
    db = None
    try:
        db = sqlite3.connect(path, _LOCK_SECONDS, isolation_level=None, check_same_thread=False)
        (owner,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if owner != _APPLICATION_ID and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise sqlite3.DatabaseError("it belongs to another program")
        if refusal := _later_format(version):
            db.close()
            raise InvalidInput(f"The store {path!r} cannot be opened, as {refusal}")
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
