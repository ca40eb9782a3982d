"""Stores hosted models' responses in SQLite, so that none is paid for twice."""

import hashlib
import json
import sqlite3
import threading
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from torchtune_judges.errors import InputError, RunError

FILE_NAME = "judge_cache.sqlite"
BUSY_SECONDS = 300
TABLE = (
    "CREATE TABLE IF NOT EXISTS responses (key BLOB PRIMARY KEY, address BLOB, response BLOB, is_usable INT)"
)


def cache_key(*deciders: Any) -> bytes:
    """Digests all that decides an answer. Stored caches hold these, so the encoding must not change."""
    return hashlib.sha256(json.dumps(deciders, sort_keys=True, default=str).encode()).digest()


class ResponseCache:
    """With no path, it stores nothing. Each write is a transaction, so a kill loses none and spoils nothing.

    It keeps SQLite's rollback journal, since a write-ahead log cannot be shared between nodes.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._lock = threading.Lock()  # SQLite's own wait for a lock is a coarse poll
        self._unwritten: deque[list[Any]] = deque()
        self._asking_lock = threading.Lock()
        self._asking: WeakValueDictionary[bytes, Any] = WeakValueDictionary()

    def check(self) -> None:
        """Refuses a path at which no cache can be kept, before anything is paid for."""
        try:
            if self.path is not None:
                with self._connection(self.path) as database:
                    database.execute("DELETE FROM responses WHERE key IS NULL")
        except RunError as error:
            raise InputError(str(error)) from None

    def lock_for(self, key: bytes) -> Any:
        """Returns the lock under which a question is asked, so that two threads do not both pay for it."""
        with self._asking_lock:
            return self._asking.setdefault(key, threading.RLock())

    def get(self, key: bytes) -> Any:
        if self.path is None:
            return None
        with self._connection(self.path) as database:
            row = database.execute("SELECT response FROM responses WHERE key = ?", [key]).fetchone()
            return row and json.loads(zlib.decompress(row[0]))

    def put(self, key: bytes, address: str, response: Any, is_usable: bool) -> None:
        """Returns once the response is on disk. Threads that wait meanwhile share the next transaction."""
        if self.path is None:
            return
        self._unwritten.append(
            [key, cache_key(address), zlib.compress(json.dumps(response).encode()), is_usable]
        )
        with self._connection(self.path) as database:
            if rows := [self._unwritten.popleft() for _ in range(len(self._unwritten))]:
                database.execute("BEGIN IMMEDIATE")
                database.executemany("INSERT OR IGNORE INTO responses VALUES (?, ?, ?, ?)", rows)
                database.execute("COMMIT")

    def forget_unusable(self, address: str) -> None:
        """Drops a model's unreadable answers. Once its broken server is mended, a resume asks again."""
        if self.path is not None:
            with self._connection(self.path) as database:
                database.execute(
                    "DELETE FROM responses WHERE address = ? AND NOT is_usable", [cache_key(address)]
                )

    @contextmanager
    def _connection(self, path: Path) -> Iterator[sqlite3.Connection]:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, closing(sqlite3.connect(path, BUSY_SECONDS, isolation_level=None)) as database:
                database.execute(TABLE)
                yield database
        except (sqlite3.Error, zlib.error, OSError) as error:
            raise RunError(
                f"cache: {path} cannot be used: {error}. Set cache to another path, on a file system that "
                "has locks, or to null."
            ) from None
