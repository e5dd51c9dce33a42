"""What a release stored opens whole. Never edit a release's folder to pass this."""

import functools
import json
import sqlite3
from contextlib import closing

import pytest

import paddock
from paddock.engine.machine import instruction_set
from paddock.model_files.reader import read_model_file
from tests.releases.frozen import FOLDER, HOME, RELEASES, unpack
from tests.releases.make_home import make_home
from tests.releases.tiny_models import scores_of
from tests.releases.use_server import ONCE, ask
from tests.support.scripted_front import http_client, wait_until
from tests.support.server import running_server

# In nats. The AVX kernels are within 0.00004 of the stored answers. The portable ones round
# otherwise, which has moved `q4` by up to 0.03. NEON and AMX are unmeasured, and held to that.
LOGPROB_TOLERANCE = 0.0005 if instruction_set().startswith("avx") else 0.04
# Among all the later homes' models, some value always rounds the other way on other kernels than
# those that gave the answers. That has moved a logprob by 0.03 on AVX2, and 0.08 on portable ones.
OTHER_KERNELS_TOLERANCE = 0.2
_MAY_CHANGE = {"fitted_at"}  # a server may fit the same votes again
# Today's is what `make freeze` would write, so a fault in that shows before a release.
_HOMES = [*(each.name for each in RELEASES), pytest.param("today", marks=pytest.mark.verify)]
since_0_2_0 = pytest.mark.parametrize("release", _HOMES[1:])


def differences(then, now, where, nats=LOGPROB_TOLERANCE, tolerance=1e-4):
    """What is missing from `now`, or changed. It may have more keys, and a log may have grown."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key in then.keys() - _MAY_CHANGE:
            loose = nats if key in ("token_logprobs", "logits") else tolerance
            value = now.get(key, "absent")
            value = value[: len(then[key])] if key == "logs" else value
            yield from differences(then[key], value, f"{where} > {key}", nats, loose)
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{where} > {index}", nats, tolerance)
    elif now != (pytest.approx(then, abs=tolerance) if isinstance(then, float) else then):
        yield f"{where} was {then!r}, and is {now!r}"


@functools.cache
def packed(release):
    return make_home() if release == "today" else (FOLDER / release / HOME).read_bytes()


@pytest.fixture(params=_HOMES)
def release(request):
    return request.param


@pytest.fixture
def folder(release, tmp_path):
    return unpack(packed(release), tmp_path / "moved here")


@pytest.fixture
def seen(folder):
    return json.loads((folder / "seen.json").read_text())


@pytest.fixture
def nats(release, seen):
    """How far a logprob may move."""
    if release == "0.1.0":
        return LOGPROB_TOLERANCE
    return 0.0005 if seen["kernels"] == instruction_set() else OTHER_KERNELS_TOLERANCE


def serving(folder):
    return running_server(None, "--config", folder / "paddock.toml", home=folder / "home")


def revision_of(database):
    with closing(sqlite3.connect(database)) as db:
        return db.execute("SELECT version_num FROM alembic_version").fetchone()[0]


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
def test_a_server_on_its_home_has_the_same_records_and_answers_and_carries_on(
    release, folder, seen, nats
):
    keys, database = seen["keys"], folder / "home" / "paddock.db"
    revision, stored = revision_of(database), list(folder.glob("home/artifacts/[!.]*/*"))
    with (
        serving(folder) as server,
        http_client(server.url, keys["admin"]) as http,
        paddock.Client(server.url, keys["admin"]) as admin,
        paddock.Client(server.url, keys["developer"]) as developer,
        paddock.Client(server.url, keys["revoked"]) as revoked,
    ):
        found = []
        for each in seen["exchanges"]:
            reply = ask(http, each["path"], each.get("body"))
            if (release, each["path"]) == ("0.1.0", "/arena/battles?source=people"):
                assert_each_voter_has_one_new_pseudonym(each["reply"]["battles"], reply["battles"])
            found += differences(each["reply"], reply, each["path"], nats)
        assert found == []
        assert stored
        assert [path for path in stored if not path.exists()] == []
        snapshots = list(database.parent.glob("paddock.db.*.snapshot"))
        is_migrated = revision_of(database) != revision
        assert list(map(revision_of, snapshots)) == [revision] * is_migrated
        assert not any(each.stat().st_mode & 0o077 for each in snapshots)

        with pytest.raises(paddock.errors.UnauthorizedError):
            revoked.models()
        with pytest.raises(paddock.errors.ForbiddenError):
            developer.deactivate("tiny-q8_v1")
        votes = len(list(admin.battles()))
        admin.vote(admin.battle("Hello", pair=("tiny-q8_v1", "adas-best")).battle_id, "left")
        assert len(list(admin.battles())) == votes + 1
        assert admin.redeploy("resting_v1").status == "deployed"
        assert developer.resubmit("tiny-q4_v1") == "tiny-q4_v2"
        if release != "0.1.0":
            assert_turns_and_canaries_carry_on(server.url, http, admin, seen)


def assert_turns_and_canaries_carry_on(url, http, admin, seen):
    """Much of this finds a row by a hash, which must still come out the same."""

    def troubled_users():
        canary = admin.alias("trial").canary
        sides = canary.baseline, canary.candidate
        thumbs = sum(side.thumbs_down for side in sides)
        return thumbs, sum(side.troubled_users["feedback"] for side in sides)

    again = http.post("/models/tiny-bf16_v1/resubmit", json={"model_name": "guarded"}, headers=ONCE)
    assert again.json() == {"submission_id": "guarded_v1"}
    (response,) = (each["reply"] for each in seen["exchanges"] if "/responses/" in each["path"])
    more = {"input": "And?", "previous_response_id": response["id"], "max_output_tokens": 16}
    usage = ask(http, "/v1/responses", more)["usage"]
    assert usage["input_tokens"] > 2 * response["usage"]["input_tokens"]

    edited, _ = admin.turns(user="reader")
    assert admin.replay(edited.reply_id).model == edited.model
    assert troubled_users() == (2, 1)
    with paddock.Client(url, seen["keys"]["app"]) as app:
        with pytest.raises(paddock.errors.ForbiddenError):
            app.character_chat({}, model="tiny-q8_v1")
        app.give_feedback("trial", False, reply_id=edited.reply_id, user_id="reader")
    wait_until(lambda: troubled_users()[0] == 3)
    assert troubled_users() == (3, 1)
    assert admin.feedback(edited.model).thumbs_up == 0  # the same person changed their mind
    assert admin.forget("reader").turns == 2
    assert admin.rollback("trial").canary is None
    assert admin.rollback("trial").submission_id == "tiny-q4_v1"


@pytest.mark.slow
@since_0_2_0
def test_its_heads_and_its_artifacts_of_every_family_give_the_same_scores(folder, seen, nats):
    scores = {path: scores_of(folder / path) for path in seen["scores"]}
    assert list(differences(seen["scores"], scores, "scores", nats)) == []


@pytest.mark.slow
@pytest.mark.verify
@since_0_2_0
def test_its_models_that_need_pytorch_give_the_same_answers(folder, seen):
    with serving(folder) as server, http_client(server.url, seen["keys"]["admin"]) as http:
        for each in seen["with_pytorch"]:
            http.post(f"/models/{each['body']['model']}/redeploy").raise_for_status()
            reply = ask(http, each["path"], each["body"])
            found = differences(each["reply"], reply, each["path"], OTHER_KERNELS_TOLERANCE)
            assert list(found) == []
