"""Under default settings, no request loses data, gets a wrong result or learns another's secret."""

import hashlib
import json
import socket

import pytest

from paddock import errors
from paddock.fleet.memory import MIB
from paddock.spec.character import Dropped
from paddock.spec.events import Started
from paddock.spec.keys import Caller
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import (
    CHAT,
    DECIDE,
    ScriptedService,
    http_client,
    saying,
    scripted_front,
    wait_until,
)
from tests.support.submissions import ScriptedClassifier

ADA, BOB = Caller(user="ada"), Caller(user="bob")


@pytest.fixture
def arena():
    with scripted_arena("a", "b") as arena:
        yield arena


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "run").mkdir()
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_text("{}")
    (folder / "model.safetensors").write_bytes(bytes(MIB // 2))
    return folder


def stored(arena):
    return arena.front.platform.store.keys()


def uploads(arena):
    return [key for key in stored(arena) if key.startswith("upload-")]


@pytest.mark.parametrize("again", ["redeploy", "resubmit"])
def test_a_failed_submission_keeps_its_upload_and_can_be_tried_again(arena, folder, again):
    ada = arena.client("ada", "developer", max_upload_mb=1)
    arena.front.platform.runtime.failures = [errors.CheckpointError("Not today.")]
    with pytest.raises(errors.StageError, match="Not today"):
        ada.wait(id := ada.submit(folder))
    arena.admin.teardown("b_v1")  # once that is swept, so would the upload have been
    wait_until(lambda: "b" not in stored(arena))
    assert len(uploads(arena)) == 1
    with pytest.raises(errors.QuotaError, match="tear down a failed one"):
        ada.submit(folder)
    id = ada.redeploy(id).submission_id if again == "redeploy" else ada.resubmit(id)
    assert ada.wait(id).status == "deployed"
    wait_until(lambda: not uploads(arena))


def test_a_failed_resubmission_keeps_the_only_copy_of_an_uploaded_model(arena, folder):
    admin, runtime = arena.admin, arena.front.platform.runtime
    admin.wait(admin.submit(folder))
    broken = runtime.services["run_v2"] = ScriptedService()
    broken.script = [errors.NumericalError("Not finite.")]
    with pytest.raises(errors.StageError):
        admin.wait(admin.resubmit("run_v1", max_context=256))  # so in a replica of its own
    for id in ("run_v1", "b_v1"):
        admin.teardown(id)
    wait_until(lambda: "b" not in stored(arena))
    broken.script = saying("Hi")
    assert admin.wait(admin.redeploy("run_v2").submission_id).status == "deployed"
    assert "run" in stored(arena)


def test_an_alias_is_left_without_a_model_only_by_force_and_then_the_server_is_not_ready(arena):
    admin, ready = arena.admin, lambda: arena.front.http.get("/ready")
    admin.promote("live", admin.submit_blend(["a_v1", "b_v1"]))
    admin.deactivate("a_v1")
    for remove in (admin.deactivate, admin.teardown):
        for id in ("b_v1", "blend_v1"):
            with pytest.raises(errors.ConflictError, match="alias live"):
                remove(id)
    assert ready().status_code == 200
    admin.deactivate("b_v1", force=True)
    assert (ready().status_code, "alias live" in ready().text) == (503, True)
    admin.redeploy("a_v1")
    assert ready().status_code == 200


def test_an_aliased_model_that_cannot_load_is_not_ready_until_it_has_mended(arena, monkeypatch):
    monkeypatch.setattr("paddock.work.fleet_sync.MEND_SECONDS", 0)
    front, services = arena.front, arena.front.platform.runtime.services
    arena.admin.promote("live", "a_v1")
    front.call(front.platform.fleet.get("a_v1").unload())
    working, services["a_v1"] = services["a_v1"], ScriptedService()
    services["a_v1"].script = [errors.NumericalError("Not finite.")]
    assert front.http.post("/v1/chat/completions", json=CHAT | {"model": "live"}).is_server_error
    assert front.http.get("/ready").status_code == 503
    services["a_v1"] = working
    wait_until(lambda: arena.admin.unpin("b_v1") and front.http.get("/ready").is_success)


def test_a_name_never_leads_to_a_strangers_model(arena):
    ada, bob, app = (arena.client(user, "developer") for user in ("ada", "bob", "app"))
    arena.enter("bobs", caller=BOB)
    arena.enter("first", caller=ADA, model_name="mara")
    with pytest.raises(errors.ForbiddenError, match="take the name mara"):
        bob.promote("mara", "bobs_v1")

    for name in ("tom", "official"):
        bob.promote(name, "bobs_v1")
    arena.enter("second", caller=ADA, model_name="tom")
    arena.enter("third", model_name="official")
    assert [each.model("tom").root for each in (ada, bob, app)] == [
        "second_v1",
        "bobs_v1",
        "bobs_v1",
    ]
    assert {card.id: card.root for card in ada.models()}["tom"] == "second_v1"
    assert app.model("official").root == "third_v1"
    ada.teardown("second_v1")
    with pytest.raises(errors.ModelNotFoundError):
        ada.model("tom")


def test_a_thumb_goes_to_the_model_that_wrote_the_reply_and_the_last_one_stands(arena):
    admin, hello = arena.admin, CHAT | {"model": "live"}
    admin.promote("live", "a_v1")
    reply_id = arena.front.http.post("/v1/chat/completions", json=hello).json()["id"]
    turn_id = arena.front.http.post("/models/live/chat", json={}).json()["id"]
    admin.promote("live", "b_v1")
    for is_up, comment in ((False, ""), (False, "Too short."), (True, "")):
        admin.give_feedback("live", is_up, comment, reply_id=reply_id, user_id="u")
    admin.give_feedback("live", False, reply_id=turn_id, user_id="u")
    old, new = admin.feedback("a_v1"), admin.feedback("b_v1")
    assert (old.thumbs_up, old.thumbs_down, new.feedback) == (1, 1, ())
    assert [each.comment for each in old.feedback if not each.counted] == ["Too short."]
    with pytest.raises(errors.ConflictError, match="reply_id"):
        admin.give_feedback("live", False)
    with pytest.raises(errors.ConflictError, match="by a_v1"):
        admin.give_feedback("b_v1", False, reply_id=reply_id)


def test_a_guessed_name_does_not_confirm_itself(arena, tmp_path):
    with scripted_arena("a", "b", database_url=f"sqlite:///{tmp_path}/db") as other:
        for each in (arena, other):
            each.vote_for("a", user_id="ann@example.com")
        here, there = (next(each.admin.battles()).voter for each in (arena, other))
    plain = hashlib.sha256(ascii(("admin", "ann@example.com")).encode()).hexdigest()[:20]
    assert len({here, there, plain}) == 3


def test_a_reward_model_with_several_labels_needs_the_good_one_named(arena):
    classifier, status = ScriptedClassifier(), ScriptedClassifier.latest_status
    info = status.info.model_copy(update={"labels": ("neutral", "toxic")})
    classifier.latest_status = status.model_copy(update={"info": info})
    arena.front.platform.runtime.services |= {f"reward-r_v{n}": classifier for n in (1, 2)}
    with pytest.raises(errors.StageError, match="'neutral', 'toxic'"):
        arena.admin.wait(arena.admin.submit("m", reward_model="r"))
    assert arena.admin.wait(arena.admin.resubmit("m_v1", reward_label="neutral")).reward_label


def test_the_memory_budget_counts_a_quantizer_and_a_second_copy():
    with scripted_arena("a", memory_mb=200) as arena:  # which holds one model of 150 MiB
        admin, runtime = arena.admin, arena.front.platform.runtime
        with pytest.raises(errors.OutOfMemoryError, match="second copy of a_v1"):
            admin.redeploy("a_v1")
        runtime.quantizer_bytes = 300 * MIB
        with pytest.raises(errors.StageError, match="Quantizing huge needs 300 MiB"):
            admin.wait(admin.submit("huge"))
        runtime.quantizer_bytes, runtime.failures = 100 * MIB, [errors.CheckpointError("Seen.")] * 2
        with pytest.raises(errors.StageError, match="Seen"):
            admin.wait(admin.submit("large"))
        assert runtime.loaded == []


def test_each_user_and_each_salt_has_a_prefix_cache_of_its_own(front, admin):
    def salts(user, **more):
        front.service.requests.clear()
        with http_client(front.url, admin.create_key(user).key) as http:
            for path, body in (
                ("/v1/chat/completions", CHAT),
                ("/v1/chat/completions", CHAT | {"model": "default:character"}),
                ("/v1/completions", {"prompt": "Hi"}),
                ("/models/default/chat", {}),
                ("/decide", DECIDE),
            ):
                assert http.post(path, json=body | more).is_success
        [salt] = {request.cache_salt for request in front.service.requests}
        return salt

    assert salts("ada") == salts("ada")
    assert len({"", salts("ada"), salts("bob"), salts("ada", cache_salt="x")}) == 4


def test_the_limit_on_logprobs_holds_without_max_tokens(front):
    front.service.script[0] = Started(prompt_tokens=5, max_tokens=2000)
    body = CHAT | {"n": 64, "logprobs": True, "top_logprobs": 20}
    reply = front.http.post("/v1/chat/completions", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "logprobs")


def test_every_route_reports_a_cut():
    with scripted_front() as front:
        dropped = Dropped(memory_tokens=7)
        front.service.script[0] = Started(prompt_tokens=5, dropped=dropped)
        body = CHAT | {"model": "default:character"}
        whole = front.http.post("/v1/chat/completions", json=body).json()
        stream = front.http.post("/v1/chat/completions", json=body | {"stream": True}).text
        first = json.loads(stream.partition("\n")[0].removeprefix("data: "))
        assert whole["dropped"] == first["dropped"] == dropped.model_dump()
        other = front.http.post("/models/submit", json={"model_repo": "b"}).json()["submission_id"]
        front.call(front.platform.lifecycle.deployment(other))
        assert front.http.post("/arena/battles", json={}).json()["input_was_cut"]


def test_health_names_the_model_only_to_a_key(front):
    assert front.http.get("/health").json()["model"]["model_repo"] == "org/model"
    for key in (None, "wrong"):
        with http_client(front.url, key) as http:
            assert http.get("/health").json()["model"]["model_repo"] is None


def test_without_a_key_a_forwarded_request_is_refused():
    with scripted_front(api_key=None) as front:
        assert front.http.get("/keys").is_success
        for header in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via", "CF-Connecting-IP"):
            assert front.http.get("/keys", headers={header: "192.0.2.1"}).status_code == 403
            assert front.http.get("/ready", headers={header: "192.0.2.1"}).is_success
        with socket.create_connection(("127.0.0.1", int(front.url.rpartition(":")[2]))) as nginx:
            nginx.sendall(b"GET /keys HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            assert b" 403 " in nginx.recv(100)
