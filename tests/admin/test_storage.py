"""Backups, restores and the disk, through the commands."""

import itertools
import json
import shutil
from contextlib import closing

import pytest
from sqlalchemy import text
from typer.testing import CliRunner

from paddock import Client
from paddock.admin import backup
from paddock.artifacts.home import Home
from paddock.artifacts.store import open_store
from paddock.checkpoints.download import fetch
from paddock.cli.main import app
from paddock.db.database import Database, upgrade
from paddock.db.engines import parse_url
from paddock.errors import ConfigurationError, DamagedObjectError, UnauthorizedError
from tests.support.hub import MODEL, StandInHub, resolve_cached
from tests.support.postgres import postgres  # noqa: F401
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import HANG, wait_until

LOCAL, SHARED = "sqlite and a folder", "postgresql and s3"


def paddock(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def flags_of(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def home_of(arena):
    return arena.front.platform.settings.home


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """With a cache of its own, since `disk --clean` deletes from it."""
    hub = StandInHub()
    hub.stand_in(monkeypatch, tmp_path / "hub")
    yield hub
    hub.stop()


@pytest.fixture
def place(request, tmp_path):
    """Makes the settings of an empty database and store, of either kind."""
    numbers = itertools.count()

    def make(kind):
        folder = tmp_path / f"place {next(numbers)}"
        if kind == LOCAL:
            folder.mkdir()
            return {"database_url": f"sqlite:///{folder}/db", "artifact_url": f"{folder}/store"}
        request.getfixturevalue("s3_url")  # for its credentials
        database, store = map(request.getfixturevalue, ("postgres", "s3_server"))
        return {"database_url": database.new_url(), "artifact_url": store.new_url()}

    return make


@pytest.mark.parametrize("kind", [LOCAL, SHARED])
def test_a_backup_of_a_running_server_is_restored_elsewhere(place, tmp_path, kind):
    old, new, folder = place(kind), place(kind), tmp_path / "backups" / "monday"
    with scripted_arena("a", "b", "gone", **old) as arena:
        arena.admin.teardown("gone_v1")
        arena.admin.promote("live", "a_v1")
        arena.admin.give_feedback("a_v1", True, "NUL \0 and 🐎")
        arena.vote_for("a", 3)
        key = arena.admin.create_key("ada").key
        records = [arena.admin.submission(id).logs for id in ("a_v1", "gone_v1")]
        battles = list(arena.admin.battles())
        said = paddock("backup", folder, "--home", home_of(arena), *flags_of(old))
    assert "submissions 3; votes 3; keys 1; artifacts and uploads 2" in said
    assert folder.stat().st_mode & 0o077 == 0

    paddock("restore", folder, "--keys", "--home", tmp_path / "new home", *flags_of(new))
    with pytest.raises(ConfigurationError, match="overwrites nothing"):
        paddock("restore", folder, "--home", tmp_path / "new home", *flags_of(new))
    with scripted_arena(**new) as arena, Client(arena.front.url, key) as ada:
        assert [ada.submission(id).logs for id in ("live", "gone_v1")] == records
        assert list(arena.admin.battles()) == battles
        assert arena.admin.feedback("a_v1").feedback[0].comment == "NUL \0 and 🐎"
        assert arena.front.platform.store.keys() == ["a", "b"]
        ada.vote(ada.battle("Hi").battle_id, "tie")  # new rows get new numbers
        ada.give_feedback("b_v1", False)
        ada.wait(ada.submit("ada/model"))
        assert arena.board().num_votes == 4


@pytest.mark.parametrize("kind", [LOCAL, SHARED])
def test_databases_that_share_a_store_delete_only_what_neither_needs(place, tmp_path, kind):
    old = place(kind)
    trial = place(kind) | {"artifact_url": old["artifact_url"]}

    def tear_down(arena, name):
        arena.admin.teardown(f"{name}_v1")
        rows = text(f"SELECT count(*) FROM stored WHERE key = '{name}'")
        wait_until(
            lambda: not arena.front.call(arena.front.platform.db.read(lambda s: s.scalar(rows)))
        )
        return arena.front.platform.store.keys()

    with scripted_arena("a", "b", **old) as original:
        paddock("backup", tmp_path / "backup", "--home", home_of(original), *flags_of(old))
        paddock("restore", tmp_path / "backup", "--home", tmp_path / "trial", *flags_of(trial))
        assert tear_down(original, "b") == ["a", "b"]
        with scripted_arena(**trial) as copy:
            assert tear_down(copy, "a") == ["a", "b"]
            assert tear_down(copy, "b") == ["a"]
            paddock("disk", "--clean", "--home", home_of(copy), *flags_of(trial))
            assert copy.front.platform.store.keys() == ["a"]
            paddock("disk", "--clean", "--sole-database", "--home", home_of(copy), *flags_of(trial))
            assert copy.front.platform.store.keys() == []


def test_a_restore_brings_back_no_session_and_no_key_unasked(place, tmp_path):
    new = place(LOCAL)
    with scripted_arena("a") as arena:
        key = arena.admin.create_key("ada").key
        signed_in = arena.front.http.post("/ui/session")
        assert signed_in.cookies
        paddock("backup", tmp_path / "backup", "--home", home_of(arena))
    said = paddock("restore", tmp_path / "backup", "--home", tmp_path / "new", *flags_of(new))
    assert ("(ada)" in said, "--keys" in said) == (True, True)
    with scripted_arena(**new) as arena, Client(arena.front.url, key) as ada:
        with pytest.raises(UnauthorizedError):
            ada.models()
        count = text("SELECT count(*) FROM sessions")
        assert arena.front.call(arena.front.platform.db.read(lambda s: s.scalar(count))) == 0


def test_a_model_that_arrives_during_a_backup_is_in_it_whole(tmp_path):
    with scripted_arena("a") as arena:
        settings, copied = arena.front.platform.settings, []

        def meanwhile(line):
            copied.append(line)
            if len(copied) == 1:
                arena.admin.teardown("a_v1")
                wait_until(lambda: not arena.front.platform.store.keys())
                arena.enter("b")

        report = backup.back_up(settings, tmp_path / "backup", meanwhile)
    assert (report.rows["submissions"], report.damaged) == (2, [])
    assert open_store(tmp_path / "backup" / "artifacts", tmp_path).keys() == ["b"]


def test_a_backup_names_what_is_damaged_and_overwrites_nothing(tmp_path):
    with pytest.raises(ConfigurationError, match="No Paddock server"):
        paddock("backup", tmp_path / "backup", "--home", tmp_path / "mistyped")
    assert list(tmp_path.iterdir()) == []
    with scripted_arena("a", "b") as arena:
        (home_of(arena) / "artifacts" / "a" / "weights.bin").write_text("rotten")
        with pytest.raises(DamagedObjectError, match="files of a_v1 are"):
            paddock("backup", tmp_path / "backup", "--home", home_of(arena))
        with pytest.raises(ConfigurationError, match="overwrites nothing"):
            paddock("backup", tmp_path / "backup", "--home", home_of(arena))
    assert open_store(tmp_path / "backup" / "artifacts", tmp_path).keys() == ["b"]
    with pytest.raises(DamagedObjectError, match=r"files of a_v1 are.*another backup"):
        paddock("restore", tmp_path / "backup", "--home", tmp_path / "restored")


def test_a_backup_follows_a_link_and_refuses_a_mount_point_at_once(tmp_path, monkeypatch):
    with closing(Database(parse_url(None, tmp_path))) as db, db.writing() as session:
        upgrade(session)
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.is_mount", lambda path: path.name == "disk")
        with pytest.raises(ConfigurationError, match="folder inside it"):
            paddock("backup", tmp_path / "link", "--home", tmp_path)
    paddock("backup", tmp_path / "link", "--home", tmp_path)
    assert (tmp_path / "disk" / backup.DATABASE_FILE).is_file()


def test_a_backup_before_an_upgrade_migrates_nothing(tmp_path):
    def revision(file):
        with closing(Database(parse_url(f"sqlite:///{file}", tmp_path))) as db, db.reading() as s:
            return s.scalar(text("SELECT version_num FROM alembic_version"))

    with closing(Database(parse_url(None, tmp_path))) as db, db.writing() as session:
        upgrade(session, "0001")
    paddock("backup", tmp_path / "backup", "--home", tmp_path)
    assert (
        revision(tmp_path / "paddock.db") == revision(tmp_path / "backup/database.sqlite") == "0001"
    )


def test_cleaning_frees_only_what_paddock_fetched_and_nothing_waits_for(hub, tiny_checkpoint):
    files = {path.name: path.read_bytes() for path in tiny_checkpoint.iterdir()}
    hub.commits["ab12" * 10], hub.refs["theirs"] = files, "ab12" * 10  # the scripted job's commit
    hub.publish(files | {"config.json": files["config.json"] + b" "})
    fetch(MODEL, revision="theirs", progress=lambda _: None)

    with scripted_arena("a", "b") as arena:
        fetch(MODEL, note=Home(home_of(arena)).note_download, progress=lambda _: None)

        def disk(*flags):
            items = json.loads(paddock("disk", "--home", home_of(arena), "--json", *flags))
            return {(each["kind"], each["name"], each["spare"]): each for each in items}

        arena.admin.wait(arena.admin.submit(MODEL))
        arena.admin.deactivate("b_v1")
        shutil.copytree(home_of(arena) / "artifacts", home_of(arena) / "cache")
        arena.front.platform.runtime.failures = [HANG]
        waiting = arena.admin.submit("org/an-adapter")
        assert disk()["artifact", "b", False]["submissions"] == {"b_v1": "inactive"}
        assert [item for item in disk() if item[2]] == [("copy", "b", True)]
        arena.admin.teardown(waiting)
        arena.admin.wait(arena.admin.submit(MODEL, remote={"url": "http://127.0.0.1:1/v1"}))
        assert ("download", MODEL, True) in disk()
        Home(home_of(arena)).comparisons.mkdir()
        (Home(home_of(arena)).comparisons / "replies").write_text("Hello")
        assert disk()["scratch", "paddock compare", False]["nbytes"] == 5
        assert "nothing: spare" in paddock("disk", "--home", home_of(arena))
        assert not any(spare for _, _, spare in disk("--clean"))
        assert open_store(home_of(arena) / "cache", home_of(arena)).keys() == ["a", "example-tiny"]
        assert arena.front.platform.store.keys() == ["a", "b", "example-tiny"]
    assert resolve_cached(MODEL) is None
    assert resolve_cached(MODEL, "theirs") is not None
