"""Storing, finding, replaying and forgetting turns, over HTTP."""

import json
import time
from datetime import UTC, datetime, timedelta

import pytest

from paddock.db import expiry
from paddock.errors import DatabaseUnavailableError, ForbiddenError, RouteNotFoundError
from paddock.spec.keys import Caller
from paddock.turns import book
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import CHAT

HELLO = {"chat_history": [{"sender": "user", "message": "Hello"}]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type": "string"}}}
SUBSET = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
CALLED = [
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": {"name": "f"}}]},
    {"role": "tool", "content": "", "tool_call_id": "1"},
]
REQUESTS = [
    ("/v1/chat/completions", {"messages": CALLED, "tools": [TOOL], "tool_choice": SUBSET}),
    ("/v1/chat/completions", CHAT | {"tools": [TOOL], "tool_choice": TOOL}),
    ("/v1/chat/completions", CHAT | {"functions": [{"name": "f"}], "function_call": {"name": "f"}}),
    ("/v1/chat/completions", CHAT | {"temperature": 0.3, "stop": "x", "logit_bias": {"5": 1}}),
    ("/v1/chat/completions", CHAT | {"tools": [TOOL], "sampler_seed": -1, "seed": 4}),
    ("/v1/chat/completions", CHAT | {"response_format": SCHEMA}),
    ("/v1/chat/completions", CHAT | {"model": "a:character", "top_k": 3}),
    ("/v1/completions", {"prompt": "Once"}),
    ("/v1/completions", {"prompt": [1, 2]}),
    ("/v1/responses", {"input": "Hello", "instructions": "Be brief."}),
    ("/v1/messages", CHAT | {"max_tokens": 9}),
    ("/models/a/chat", HELLO),
]


def by_seed(request):
    return f"Seed {request.sampling.seed}"


def ask(arena, path="/v1/chat/completions", body=CHAT, **more):
    named = {} if path.startswith("/models") else {"model": "a"}
    return arena.front.http.post(path, json=named | body | more).raise_for_status().json()


@pytest.fixture(scope="module")
def keeping():
    with scripted_arena("b", store_turns=2) as arena:
        arena.talker = arena.enter("a", by_seed)
        yield arena


@pytest.fixture
def arena():
    with scripted_arena("a", "b") as arena:
        yield arena


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_a_reply_gives_its_seed_and_a_replay_asks_exactly_the_same(keeping, path, body):
    reply = ask(keeping, path, body)
    first, turn = keeping.talker.requests[-1], keeping.admin.turn(reply["id"])
    assert (turn.reply, turn.seed, turn.model) == (f"Seed {reply['seed']}", reply["seed"], "a_v1")
    assert turn.expires - turn.created == timedelta(days=2)

    assert keeping.admin.replay(turn.reply_id).same
    assert keeping.talker.requests[-1] == first
    other = keeping.admin.replay(turn.reply_id, "b")
    assert (other.model, other.reply, other.same) == ("b_v1", "I am b", False)
    assert next(keeping.admin.turns()) == turn  # no replay was stored


def test_turns_are_found_by_user_and_time_in_the_command_and_on_the_page(keeping, monkeypatch):
    monkeypatch.setattr(book, "PAGE_SIZE", 2)
    keeping.admin.promote("live", "a_v1")
    user, messages = "<b>ann</b>", [{"role": "user", "content": "<script>\0"}]
    more = {"model": "live", "user": user, "metadata": {"app": "x"}, "messages": messages}
    first = ask(keeping, **more)["id"]
    middle = datetime.now(UTC)
    later = [ask(keeping, **more)["id"] for _ in range(2)]

    def ids(**query):
        return [turn.reply_id for turn in keeping.admin.turns(user=user, **query)]

    assert (ids(since=middle), ids(until=middle)) == (later[::-1], [first])
    assert (len(ids(model="a_v1")), ids(model="b_v1")) == (3, [])
    turn = keeping.admin.turn(first)
    assert (turn.alias, turn.key_user, turn.metadata) == ("live", "admin", {"app": "x"})
    assert keeping.command("turns", "--user", user, "--limit", 2).stdout.count("chatcmpl-") == 2
    assert f"seed: {turn.seed}" in keeping.command("turns", first).stdout
    assert "exactly the same" in keeping.command("turns", first, "--replay").stdout
    for query in ({"user": user, "since": ""}, {"reply_id": first}):
        page = keeping.front.http.get("/ui/turns", params=query).raise_for_status().text
        assert ("&lt;script&gt;" in page, "<b>ann" in page) == (True, False)
    assert keeping.front.http.get("/ui/turns?since=soon").status_code == 400


def test_a_stream_is_stored_whole(keeping):
    lines = keeping.front.http.post(
        "/v1/chat/completions", json=CHAT | {"model": "b", "stream": True}
    )
    chunk = json.loads(lines.text.partition("\n")[0].removeprefix("data: "))
    turn = keeping.admin.turn(chunk["id"])
    assert (turn.reply, turn.seed, turn.is_whole) == ("I am b", chunk["seed"], True)


def test_only_admins_and_a_models_owner_read_its_turns(keeping):
    keeping.enter("org-mine", caller=Caller(user="dev"), model_repo="org/mine")
    own, other = ask(keeping, model="org-mine_v1")["id"], ask(keeping)["id"]
    developer = keeping.client("dev", "developer")
    assert [turn.reply_id for turn in developer.turns()] == [own]
    with pytest.raises(RouteNotFoundError):
        developer.replay(other)
    with pytest.raises(ForbiddenError):
        keeping.client("app", "client").turn(own)


def test_nothing_is_stored_unless_it_is_asked_for(arena):
    for path, body in REQUESTS:
        ask(arena, path, body)
    assert list(arena.admin.turns()) == []
    asked = [ask(arena, *each, store=True)["id"] for each in REQUESTS if "messages" not in each[0]]
    assert [turn.reply_id for turn in arena.admin.turns()] == asked[::-1]


def test_deleting_a_response_deletes_its_turn_unless_the_operator_keeps_all(arena, keeping):
    for server, status in ((arena, 404), (keeping, 200)):
        id = ask(server, "/v1/responses", {"input": "Hi"}, store=True)["id"]
        server.front.http.delete(f"/v1/responses/{id}").raise_for_status()
        assert server.front.http.get(f"/turns/{id}").status_code == status


def test_a_turn_expires(arena, monkeypatch):
    id, platform = ask(arena, store=True)["id"], arena.front.platform
    assert arena.admin.turn(id)
    later = time.time() + book.DEFAULT_DAYS * 86_400 + 1
    with monkeypatch.context() as patch:
        for module in (book, expiry):
            patch.setattr(module, "time", type("Clock", (), {"time": lambda: later}))
        assert list(arena.admin.turns()) == []
        arena.front.call(expiry.delete_expired(platform.db))
    assert list(arena.admin.turns()) == []


def test_turns_past_their_limits_are_dropped_and_no_reply_fails(arena, monkeypatch):
    def stored():
        return [turn.reply_id for turn in arena.admin.turns()]

    async def refuse(*_):
        raise DatabaseUnavailableError("It is down.")

    ask(arena, store=True, metadata={"a": "a" * book.MAX_TURN_BYTES})
    assert stored() == []
    large = {"store": True, "metadata": {"a": "a" * 10_000}}
    with monkeypatch.context() as patch:
        patch.setattr(book, "MAX_WAITING_BYTES", 35_000)
        patch.setattr(arena.front.platform.db, "write", refuse)
        first, _ = ask(arena, **large)["id"], ask(arena, **large)
        assert arena.front.http.get("/turns").status_code == 503
    assert stored() == [first]
    monkeypatch.setattr(book, "MAX_BYTES_A_USER", 50_000)
    later = [ask(arena, **large)["id"] for _ in range(2)]
    assert stored() == later[::-1]


def test_forgetting_leaves_no_word_of_one_person_and_moves_no_rating(arena):
    app = arena.client("app", "client", vouches=True)

    def talk(user, words):
        messages = [{"role": "user", "content": words}]
        id = ask(arena, messages=messages, user=user, store=True)["id"]
        ask(arena, "/v1/responses", {"input": words, "user": user})
        arena.admin.give_feedback("a_v1", False, words, reply_id=id, edited_reply=words)
        app.give_feedback("b_v1", True, words, reply=words, user_id=user)
        app.vote(app.battle(words, user_id=user).battle_id, "left")
        app.vote(app.battle(words).battle_id, "left", user_id=user)
        app.battle(words, user_id=user)

    talk("ann", "marmalade")
    talk("bob", "porridge")
    before = arena.board()
    with pytest.raises(ForbiddenError):
        app.forget("ann", key_user="admin")
    assert not any(dict(arena.client("other", "client").forget("ann")).values())

    erased = json.loads(arena.command("forget", "ann", "--json").stdout)
    assert erased == {"turns": 1, "responses": 1, "battles": 3, "feedback": 2}
    files = b"".join(path.read_bytes() for path in arena.front.platform.home.folder.glob("*.db*"))
    assert (b"marmalade" in files, b"porridge" in files) == (False, True)
    assert arena.board().rows == before.rows
    assert len(list(arena.admin.battles())) == 4
    assert not any(dict(arena.admin.forget("ann")).values())


def test_each_database_stores_and_forgets(database_url):
    with scripted_arena("a", "b", database_url=database_url) as arena:
        id = ask(arena, user="ann\0", metadata={"a": "\0"}, store=True)["id"]
        arena.admin.give_feedback("a_v1", False, "\0", reply_id=id)
        arena.vote_for("a", user_id="ann")
        assert [turn.feedback[0].comment for turn in arena.admin.turns(user="ann\0")] == ["\0"]
        assert (arena.admin.forget("ann\0").turns, arena.admin.forget("ann").battles) == (1, 1)
