"""0.1.0 merged every adapter into a whole artifact, and named the base at the end of its key."""

import json
import sqlite3
import tarfile
from contextlib import closing

import pytest

from tests.releases.frozen import HOME, RELEASES
from tests.releases.test_stored_home import differences
from tests.support.scripted_front import http_client
from tests.support.server import running_server

pytestmark = [pytest.mark.slow, pytest.mark.verify]


def test_an_adapter_that_0_1_0_merged_is_served_whole(tmp_path):
    """The stored home has none, so one of its artifacts is given such a key."""
    (release,) = (folder for folder in RELEASES if folder.name == "0.1.0")
    with tarfile.open(release / HOME) as archive:
        archive.extractall(tmp_path, filter="data")
    home, seen = tmp_path / "home", json.loads((tmp_path / "seen.json").read_text())
    (plain,) = (home / "artifacts").glob("*.native-q4-v1")
    merged = plain.rename(f"{plain}-on-0123456789ab")
    with closing(sqlite3.connect(home / "paddock.db", isolation_level=None)) as db:
        for column in ("stored.key", "submissions.artifact_key", "submissions.prepared"):
            table, name = column.split(".")
            update = f"UPDATE {table} SET {name} = replace({name}, ?, ?)"
            db.execute(update, (plain.name, merged.name))
    (asked,) = (
        each for each in seen["exchanges"] if each.get("body", {}).get("model") == "tiny-q4_v1"
    )
    with (
        running_server(None, "--config", tmp_path / "paddock.toml", home=home) as server,
        http_client(server.url, seen["keys"]["admin"]) as http,
    ):
        reply = http.post(asked["path"], json=asked["body"]).json()
    assert list(differences(asked["reply"], reply, asked["path"])) == []
    assert merged.is_dir()
