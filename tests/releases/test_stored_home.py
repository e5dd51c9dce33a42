"""What a release stored opens whole. Never edit a release's folder to pass this."""

import json
import sqlite3
import tarfile
from contextlib import closing

import pytest

import paddock
from paddock.engine.machine import instruction_set
from paddock.model_files.reader import read_model_file
from tests.releases.frozen import HOME, RELEASES
from tests.support.scripted_front import http_client
from tests.support.server import running_server

# In nats. The AVX kernels are within 0.00004 of the stored answers. The portable ones round
# otherwise, which has moved `q4` by up to 0.03. NEON and AMX are unmeasured, and held to that.
LOGPROB_TOLERANCE = 0.0005 if instruction_set().startswith("avx") else 0.04
_MAY_CHANGE = {"fitted_at"}  # a server may fit the same votes again


def differences(then, now, where, tolerance=1e-4):
    """What is missing from `now`, or changed. It may have more keys, and a log may have grown."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - _MAY_CHANGE:
            loose = LOGPROB_TOLERANCE if key == "token_logprobs" else tolerance
            value = now.get(key, "absent")
            value = value[: len(then[key])] if key == "logs" else value
            yield from differences(then[key], value, f"{where} > {key}", loose)
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{where} > {index}", tolerance)
    elif now != (pytest.approx(then, abs=tolerance) if isinstance(then, float) else then):
        yield f"{where} was {then!r}, and is {now!r}"


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def folder(request, tmp_path_factory):
    with tarfile.open(request.param / HOME) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("moved here"), filter="data")
    return folder


@pytest.fixture(scope="module")
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


def test_a_lost_or_changed_value_is_a_difference_and_a_new_key_is_not():
    then = {"a": [1.0, "x"], "b": None, "token_logprobs": [-2.0]}
    assert not list(differences(then, then | {"c": 1, "token_logprobs": [-2.0003]}, ""))
    assert len(list(differences(then, {"a": [1.01, "y"], "token_logprobs": [-2.05]}, ""))) == 4
    assert len(list(differences(then, then | {"a": [1.0]}, ""))) == 1


def test_its_model_file_reads_the_same(folder, seen):
    read = read_model_file(folder / "model.yaml").model_dump(mode="json")
    assert list(differences(seen["model_file"], read, "model.yaml")) == []


def assert_each_voter_has_one_new_pseudonym(then, now):
    """Those of 0.1.0 were plain hashes. The new ones take their place in `then`."""
    pairs = {(old["voter"], new["voter"]) for old, new in zip(then, now, strict=True)}
    assert len({name for pair in pairs for name in pair}) == 2 * len(pairs)
    for battle in then:
        battle["voter"] = dict(pairs)[battle["voter"]]


@pytest.mark.slow
def test_a_server_on_its_home_has_the_same_records_and_answers_and_carries_on(folder, seen):
    keys = seen["keys"]
    with (
        running_server(None, "--config", folder / "paddock.toml", home=folder / "home") as server,
        http_client(server.url, keys["admin"]) as http,
        paddock.Client(server.url, keys["admin"]) as admin,
        paddock.Client(server.url, keys["developer"]) as developer,
        paddock.Client(server.url, keys["revoked"]) as revoked,
    ):
        found = []
        for each in seen["exchanges"]:
            method = "POST" if "body" in each else "GET"
            reply = http.request(method, each["path"], json=each.get("body")).json()
            if each["path"] == "/arena/battles?source=people":
                assert_each_voter_has_one_new_pseudonym(each["reply"]["battles"], reply["battles"])
            found += differences(each["reply"], reply, each["path"])
        assert found == []
        [snapshot] = (folder / "home").glob("paddock.db.*.snapshot")
        with closing(sqlite3.connect(snapshot)) as before:
            assert before.execute("SELECT version_num FROM alembic_version").fetchone() == ("0002",)
        assert snapshot.stat().st_mode & 0o077 == 0

        with pytest.raises(paddock.errors.UnauthorizedError):
            revoked.models()
        with pytest.raises(paddock.errors.ForbiddenError):
            developer.deactivate("tiny-q8_v1")
        votes = len(list(admin.battles()))
        admin.vote(admin.battle("Hello", pair=("tiny-q8_v1", "adas-best")).battle_id, "left")
        assert len(list(admin.battles())) == votes + 1
        assert admin.redeploy("resting_v1").status == "deployed"
        assert developer.resubmit("tiny-q4_v1") == "tiny-q4_v2"
