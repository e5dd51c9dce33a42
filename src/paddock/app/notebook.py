"""Results kept on disk by what they depend on, so that interrupted work resumes."""

import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paddock.errors import ConfigurationError


class Notebook:
    """Keys and values are JSON, and no value is None."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._reporting():
            self._connection = sqlite3.connect(path, isolation_level=None)
            self._connection.execute("CREATE TABLE IF NOT EXISTS notes (key PRIMARY KEY, value)")

    def get(self, key: object) -> Any:
        with self._reporting():
            found = self._connection.execute(
                "SELECT value FROM notes WHERE key = ?", [_digest(key)]
            )
            return json.loads(row[0]) if (row := found.fetchone()) else None

    def put(self, key: object, value: object) -> None:
        with self._reporting():
            row = (_digest(key), json.dumps(value))
            self._connection.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", row)

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise ConfigurationError(
                f"Cannot use {self._path}: {error}. Free some disk, or delete it to start afresh."
            ) from error


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()
