"""One caller's answer does not depend on the others, nor on how they leave."""

from contextlib import ExitStack

import pytest
from typesafe_sdk import Choice, TypeSafeClient

from paddock.errors import BusyError, DecisionTooLargeError
from tests.support import raw_http
from tests.support.scripted_front import CHAT, KEY, wait_until

pytestmark = pytest.mark.slow

STATE = "Order 1182 was shipped on Monday, and its box arrived crushed. " * 6
OPTIONS = {"late": "It came late", "damaged": "It was damaged", "fine": "Nothing is wrong"}
# Each takes the engine hundreds of steps.
LONG_CHAT = CHAT | {"ignore_eos": True, "n": 16, "max_tokens": 900}
LONG_REQUESTS = {
    "streamed": ("/v1/chat/completions", LONG_CHAT | {"stream": True}),
    "plain": ("/v1/chat/completions", LONG_CHAT),
    "decisions": (
        "/decide/shared",
        {
            "state": "Short.",
            "decisions": [
                {"question": f"{index} " + "very " * 900, "options": [{"id": "a"}, {"id": "b"}]}
                for index in range(64)
            ],
        },
    ),
}


def metric(http, name):
    lines = http.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"paddock_{name}{{"))


def wait_until_at_rest(http):
    held = ("queue_requests", "running_sequences", "waiting_sequences", "kv_pages_in_use")
    wait_until(lambda: not any(metric(http, name) for name in held))


def test_probabilities_are_bit_identical_alone_among_others_and_under_chat(
    server, own_client, http
):
    def alone():
        return own_client.decide(STATE, "What went wrong?", OPTIONS)

    def among_others(word):
        questions = [
            {"question": f"Is it {word} {i}?", "options": ["yes", "no"]} for i in range(23)
        ]
        questions.insert(13, {"question": "What went wrong?", "options": OPTIONS})
        return own_client.decide_shared(STATE, questions).results[13]

    with raw_http.post(server.url, *LONG_REQUESTS["plain"], KEY):
        wait_until(lambda: metric(http, "running_sequences"))
        answers = [among_others("box"), alone()]  # the first has nothing cached
        assert metric(http, "queue_requests") == 1
    wait_until_at_rest(http)
    answers += [alone(), among_others("order")]
    assert (
        len({(a.probabilities, a.label_mass, a.prompt_sha256, a.input_tokens) for a in answers})
        == 1
    )
    assert sum(answers[0].probabilities) == pytest.approx(1)


def test_typesafe_and_our_own_client_get_the_same_answer(server, own_client):
    with TypeSafeClient(api_key=KEY, base_url=server.url, timeout=600) as typesafe:
        question = Choice(instructions="What went wrong?", criteria=dict.fromkeys(OPTIONS))
        answer = typesafe.system_one(state={"note": STATE}, questions={"q": question}).choices["q"]
    ours = own_client.decide({"note": STATE}, "What went wrong?", list(OPTIONS))
    assert (answer.choice, tuple(answer.probabilities.values())) == (ours.top, ours.probabilities)


def test_a_question_past_the_context_is_refused_before_any_compute(own_client, http):
    wait_until_at_rest(http)
    steps = metric(http, "engine_steps_total")
    questions = [{"question": "Is it?", "options": ["yes", "no"]}] * 20
    with pytest.raises(DecisionTooLargeError, match=r"has \d+ tokens"):
        own_client.decide_shared(STATE, [*questions, questions[0] | {"question": "why " * 1024}])
    assert metric(http, "engine_steps_total") == steps


@pytest.mark.parametrize("kind", LONG_REQUESTS)
def test_a_disconnect_stops_the_engine_and_returns_its_memory(server, http, kind):
    with raw_http.post(server.url, *LONG_REQUESTS[kind], KEY):
        wait_until(lambda: metric(http, "kv_pages_in_use"))
        steps = metric(http, "engine_steps_total")
    wait_until_at_rest(http)
    # The count is sampled, so it includes some steps from before the disconnect.
    assert metric(http, "engine_steps_total") - steps < 150


def test_queued_requests_that_leave_free_a_full_queue(server, own_client, http):
    with ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(raw_http.post(server.url, *LONG_REQUESTS["decisions"], KEY))
        wait_until(lambda: metric(http, "queue_requests") == 8)
        wait_until(lambda: metric(http, "waiting_sequences"))
        with pytest.raises(BusyError):
            own_client.decide(STATE, "What went wrong?", OPTIONS)
        assert own_client.health().model.requests_in_flight == 8
    wait_until_at_rest(http)
    assert own_client.decide(STATE, "What went wrong?", OPTIONS).top in OPTIONS


def test_the_log_has_the_request_id_and_neither_text_nor_key(server, http):
    body = {"messages": [{"role": "user", "content": "xylophone"}], "max_tokens": 2}
    http.post("/v1/chat/completions", json=body, headers={"x-request-id": "find-me"})
    server.wait_for("find-me")
    assert not any(word in server.output() for word in ("xylophone", KEY, "Traceback"))
