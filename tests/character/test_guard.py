"""A recipe's guard, on a running platform."""

import json

import pytest

from paddock.spec.events import Delta
from tests.support.scripted_arena import scripted_arena
from tests.support.scripted_front import CHAT, FINISHED, STARTED, ScriptedService

HELLO = {"chat_history": [{"sender": "user", "message": "Hello"}]}
GUARD = {"fallback": "Let's not."}


def say(arena, id, *texts, **more):
    service = arena.front.platform.runtime.services[id] = ScriptedService()
    ends = [Delta(candidate=n, finish_reason="stop") for n in range(len(texts))]
    begun = [Delta(candidate=n, text=text, **more) for n, text in enumerate(texts)]
    service.script = [STARTED, *begun, *ends, FINISHED]


@pytest.fixture(scope="module")
def arena():
    with scripted_arena("plain") as arena:
        arena.enter("one", guard=GUARD)
        arena.enter("three", guard=GUARD, generation_params={"best_of": 3})
        arena.enter("lenient", "rude", guard={"threshold": 1})
        yield arena


def test_flagged_candidates_are_dropped_before_the_reward_picks(arena):
    say(arena, "three_v1", "You are very rude", "Hello", "So rude")  # a copy would lose to either
    reply = arena.admin.character_chat(HELLO, model="three", include_candidates=True)
    assert (reply.model_output, reply.flagged, len(reply.candidates)) == ("Hello", 2, 1)
    say(arena, "three_v1", "rude", " ", "ruder")
    assert arena.admin.character_chat(HELLO, model="three").model_output == "Let's not."
    assert arena.admin.character_chat(HELLO, model="lenient").model_output == "rude"
    assert arena.admin.submission("three_v1").guard.fallback == "Let's not."


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/models/one/chat", HELLO | {"include_candidates": True}),
        ("/v1/chat/completions", CHAT | {"model": "one"}),
        ("/v1/chat/completions", CHAT | {"model": "one:character"}),
        ("/v1/completions", {"model": "one", "prompt": "Hi"}),
        ("/v1/responses", {"model": "one", "input": "Hi"}),
        ("/v1/messages", CHAT | {"model": "one", "max_tokens": 9}),
    ],
)
def test_no_route_sends_a_flagged_word(arena, path, body, stream):
    for text, sent in (("rude", "Let's not."), ("kind", "kind")):
        say(arena, "one_v1", text)
        answer = arena.front.http.post(path, json=body | {"stream": stream}).text
        assert (json.dumps(sent) in answer, "rude" in answer) == (True, False)


@pytest.mark.parametrize("model", ["one", "one:character"])
def test_a_stored_turn_says_that_the_guard_stepped_in(arena, model):
    say(arena, "one_v1", "rude")
    body = CHAT | {"model": model, "store": True}
    id = arena.front.http.post("/v1/chat/completions", json=body).json()["id"]
    turn = arena.admin.turn(id)
    assert (turn.reply, turn.flagged) == ("Let's not.", 1)
    assert "the guard dropped: 1" in arena.command("turns", id).stdout


def test_a_thought_and_a_battle_are_guarded_too(arena):
    say(arena, "one_v1", "kind", reasoning="rude")
    assert "".join(arena.admin.chat("Hi", model="one")) == "Let's not."
    say(arena, "one_v1", "rude")
    battle = arena.admin.battle("Hi", pair=("one", "plain"))
    assert {battle.left, battle.right} == {"Let's not.", "I am plain"}


def test_the_judges_check_does_not_give_way_to_the_request_that_waits_for_it(monkeypatch):
    with scripted_arena() as arena:
        arena.enter("one", "kind", guard=GUARD)
        monkeypatch.setattr(arena.front.platform.fleet.traffic, "background_turn", None)
        assert arena.admin.character_chat(HELLO, model="one").model_output == "kind"


def test_with_no_judge_to_trust_nothing_is_sent():
    with scripted_arena() as arena:
        arena.judge.judge.insight = 0
        arena.enter("one", "kind", guard=GUARD)
        for path, body in (("/models/one/chat", HELLO), ("/v1/chat/completions", CHAT)):
            refusal = arena.front.http.post(path, json=body | {"stream": True})
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "judge_refused")
