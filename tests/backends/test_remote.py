"""The openai backend against a loopback server that misbehaves on cue."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import ValidationError

from paddock.backends.protocol import result_of
from paddock.backends.remote.backend import RemoteBackend
from paddock.backends.remote.client import Timeouts
from paddock.errors import BusyError, ConfigurationError, InvalidRequestError, UnavailableError
from paddock.spec.character import GenerationParams
from paddock.spec.deployment import EngineOptions, RemoteModel, ReplicaSpec
from paddock.spec.events import join_deltas
from paddock.spec.requests import CharacterPrompt, ChatPrompt, DecideRequest
from tests.support.backends import reply_to

pytestmark = pytest.mark.anyio

KEY = "sk-not-a-real-key"
CHAT = ChatPrompt(messages=[{"role": "user", "content": "Hello"}])
TIMEOUTS = Timeouts(silence_seconds=1.5, retry_seconds=(0, 0))
HEARTBEATS = object()


def said(content="", reason=None, **more):
    return {"choices": [{"delta": {"content": content}, "finish_reason": reason, **more}]}


def listing(**probabilities):
    top = [{"token": t.replace("_", " "), "logprob": math.log(p)} for t, p in probabilities.items()]
    return said("A", "length", logprobs={"content": [{**top[0], "top_logprobs": top}]})


class Hosted(ThreadingHTTPServer):
    """Like a hosted API: chat alone, and no extensions. `script` has its next answers.

    An answer is a list of events, or a status with headers and a message.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.bodies, self.closing = [], [], threading.Event()
        self.has_logprobs, self.owner = True, "someone"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, path, key, body):
        if key != f"Bearer {KEY}":
            return 401, {}, f"Incorrect API key provided: {key}"
        if path != "/v1/chat/completions" or body["model"] != "big":
            return 404, {}, "Not found"
        if "max_tokens" in body:
            return 400, {}, "Use 'max_completion_tokens' instead."
        self.bodies.append(body)
        if self.script:
            return self.script.pop(0)
        usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 1}}
        return [listing(A=1) if self.has_logprobs else said("A", "stop"), usage, "[DONE]"]

    def stop(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.start(200, {})
        models = [{"id": "big", "owned_by": self.server.owner}, {"id": "small"}]
        self.wfile.write(json.dumps({"data": models}).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.answer(self.path, self.headers["Authorization"], body)
        if isinstance(answer, tuple):
            self.start(*answer[:2])
            self.wfile.write(json.dumps({"error": {"message": answer[2]}}).encode())
            return
        self.start(200, {"Content-Type": "text/event-stream"})
        for event in answer:
            while event is HEARTBEATS and not self.server.closing.wait(0.05):
                self.wfile.write(b": still here\n\n")
            text = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"data: {text}\n\n".encode())

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    server = Hosted()
    server.handle_error = lambda *_: None  # a client that hangs up
    yield server
    server.stop()


def connect(server, model="big", key=KEY, **options):
    remote = RemoteModel(url=f"http://127.0.0.1:{server.server_port}", model=model, api_key=key)
    return RemoteBackend(remote, EngineOptions(**options), TIMEOUTS)


@pytest.fixture
async def backend(server):
    backend = connect(server)
    server.bodies.clear()
    yield backend
    assert (await backend.status()).load.running_sequences == 0
    await backend.close()


async def test_it_finds_out_what_the_server_can_do(backend):
    info = (await backend.status()).info
    assert info.capabilities.model_dump() == {
        "logprobs": True,
        "raw_completion": False,
        "constrained_output": False,
        "deterministic": False,
    }
    assert info.parameters is None
    assert "does not state its context" in info.warnings[0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": "sk-wrong"}, UnavailableError, "refused the key .HTTP 401"),
        ({"model": "huge"}, UnavailableError, "HTTP 404.*It lists: 'big', 'small'"),
        ({"deterministic": True}, ConfigurationError, "may not repeat"),
    ],
)
def test_a_wrong_setting_is_named_at_the_start(server, options, error, message):
    with pytest.raises(error, match=message) as raised:
        connect(server, **options)
    assert "sk-" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "Raw text"}, "raw text"),
        ({"sampling": {"top_k": 40}}, "top_k. Set it to 0"),
        ({"sampling": {"repetition_penalty": 1.1}}, "repetition_penalty"),
        ({"ignore_eos": True}, "ignore_eos"),
        ({"json_schema": {"type": "object"}}, "response_format"),
        ({"prompt": CharacterPrompt(conversation={}, formatter={}, max_input_tokens=99)}, "format"),
    ],
)
async def test_what_it_cannot_do_is_refused_and_never_sent(server, backend, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        await reply_to(backend, **{"prompt": CHAT, **options})
    assert server.bodies == []


async def test_the_default_recipe_works_on_a_server_with_no_top_k(server, backend):
    turn = CharacterPrompt(conversation={}, max_input_tokens=99)
    assert (await reply_to(backend, turn, sampling=GenerationParams().sampling())).text()
    assert "top_k" not in server.bodies[0]


async def test_a_busy_server_is_asked_again(server, backend):
    server.script = [(429, {"Retry-After": "0"}, "Slow down"), (503, {}, "Loading")]
    reply = await reply_to(backend, CHAT)
    assert (reply.text(), reply.finished.prompt_tokens, len(server.bodies)) == ("A", 9, 3)


@pytest.mark.parametrize(
    ("script", "error", "message"),
    [
        ([(429, {}, "Slow down")] * 3, BusyError, "Slow down"),
        ([(429, {"Retry-After": "3600"}, "Come back later")], BusyError, "Come back later"),
        ([(400, {}, f"Bad request from {KEY}\x1b[2J")], InvalidRequestError, r"\[key\]\\x1b"),
        ([(500, {}, "Oops")], UnavailableError, "HTTP 500 .Oops"),
        ([(307, {"Location": "/elsewhere"}, "")], UnavailableError, "HTTP 307"),
        ([(200, {}, "")], UnavailableError, "text/event-stream"),
        ([[said("Hel")]], UnavailableError, "without finishing"),
        ([[said("Hel"), {"error": {"message": "GPU fell over"}}]], UnavailableError, "fell over"),
        ([[said("Hel"), '{"choices": [']], UnavailableError, "not in OpenAI's format"),
        ([[{"choices": [{"delta": 7}]}]], UnavailableError, "at 'choices.0.delta'"),
        ([[said("Hel", "abort")]], UnavailableError, "gave up"),
        ([[said("", "content_filter")]], InvalidRequestError, "withheld"),
        ([[said("Hel"), HEARTBEATS]], UnavailableError, "silent for 1.5 s"),
    ],
)
async def test_a_fault_fails_one_request_with_its_cause(server, backend, script, error, message):
    server.script = list(script)
    with pytest.raises(error, match=message):
        await reply_to(backend, CHAT)
    assert len(server.bodies) == len(script)
    assert (await reply_to(backend, CHAT)).text() == "A"


async def test_a_server_that_has_gone_is_named(server, backend):
    server.stop()
    with pytest.raises(UnavailableError, match=f"{server.server_port} cannot be reached"):
        await reply_to(backend, CHAT)


@pytest.fixture
async def capable(server):
    """Its survey finds logprobs, tools and schemas."""
    plain = [said("A", "stop")]
    server.script = [plain, [listing(A=1)], plain, [said('{"z": "qj"}', "stop")]]
    backend = connect(server)
    yield backend
    await backend.close()


@pytest.mark.parametrize(
    ("options", "demand"),
    [
        ({"prompt": CHAT, "json_schema": {"type": "object"}}, "JSON"),
        ({"prompt": {**dict(CHAT), "tools": [{"name": "a"}], "tool_choice": "required"}}, "a tool"),
    ],
)
async def test_a_demand_that_the_server_ignores_is_an_error(server, capable, options, demand):
    server.script = [[said("Hello there", "stop")]]
    with pytest.raises(UnavailableError, match=f"was asked for {demand}"):
        await reply_to(capable, **options)


async def test_tool_calls_pass_both_ways(server, capable):
    pieces = [
        {"index": 0, "id": "call_2", "function": {"name": "tide", "arguments": '{"at"'}},
        {"index": 0, "function": {"name": None, "arguments": ": 6}"}},
    ]
    server.script = [[*(said(delta={"tool_calls": [p]}) for p in pieces), said("", "tool_calls")]]
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "call_1", "name": "tide", "arguments": "{}"}]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Low"},
    ]
    prompt = ChatPrompt(
        messages=messages, tools=[{"name": "tide"}, {"name": "wind"}], forced_tool="tide"
    )
    reply = await reply_to(capable, prompt)
    calls, sent = [call for delta in reply.deltas for call in delta.tool_calls], server.bodies[-1]
    assert [(call.id, call.name) for call in calls] == [("call_2", "tide"), (None, None)]
    assert json.loads("".join(call.arguments for call in calls)) == {"at": 6}
    assert reply.finish_reason() == "tool_calls"
    assert (sent["tool_choice"], sent["parallel_tool_calls"]) == ("required", False)
    assert [tool["function"] for tool in sent["tools"]] == [{"name": "tide"}]
    assert sent["messages"][0]["tool_calls"][0]["function"] == {"name": "tide", "arguments": "{}"}


def piece(arguments, name=None, **more):
    return said(
        delta={"tool_calls": [{"function": {"name": name, "arguments": arguments}, **more}]}
    )


TWO_CALLS = {
    "no index": [piece("{}", "tide", id="a"), piece('{"at"', "wind", id="b"), piece(": 6}")],
    "no id": [piece("{}", "tide", id="", index=0), piece('{"at": 6}', "wind", id="", index=1)],
    "interleaved, from 1, with names again": [
        piece("{", "tide", id="a", index=1),
        piece('{"at": 6}', "wind", id="b", index=2),
        piece("}", "tide", id="a", index=1),
    ],
}


@pytest.mark.parametrize("pieces", TWO_CALLS.values(), ids=TWO_CALLS)
async def test_calls_stay_apart_however_the_server_marks_and_ends_them(server, capable, pieces):
    server.script = [[*pieces, said("", "stop")]]
    prompt = ChatPrompt(messages=CHAT.messages, tools=[{"name": "tide"}, {"name": "wind"}])
    reply = join_deltas((await reply_to(capable, prompt)).deltas)
    calls = [(call.index, call.name, json.loads(call.arguments)) for call in reply.tool_calls]
    assert calls == [(0, "tide", {}), (1, "wind", {"at": 6})]
    assert len({call.id for call in reply.tool_calls if call.id}) == 2
    assert reply.finish_reason == "tool_calls"


async def test_a_server_that_fails_on_tools_is_served_without_them(server):
    server.script = [[said("A", "stop")], [listing(A=1)], (500, {}, "tools require --jinja")]
    backend = connect(server)
    assert (await reply_to(backend, CHAT)).text() == "A"
    with pytest.raises(InvalidRequestError, match="tools"):
        await reply_to(backend, ChatPrompt(messages=CHAT.messages, tools=[{"name": "tide"}]))
    await backend.close()


async def test_vllm_is_sent_nothing_past_its_limits(server):
    server.owner = "vllm"
    backend = connect(server)
    try:
        server.script = [[said("One, two. Three"), said("", "stop")]]
        reply = await reply_to(backend, CHAT, stop=("a", "b", "c", "d", "."))
        assert (reply.text(), "stop" in server.bodies[-1]) == ("One, two", False)
        assert reply.deltas[-1].stop_string == "."
        with pytest.raises(InvalidRequestError, match="takes 1,024"):
            await reply_to(backend, CHAT, sampling={"logit_bias": dict.fromkeys(range(1025), 1)})
    finally:
        await backend.close()


def thought(text, key="reasoning_content"):
    return said(delta={key: text}, logprobs={"content": [{"token": text, "logprob": -1}]})


def spelled(*pieces):
    return [said(text, logprobs={"content": [{"token": text, "logprob": -1}]}) for text in pieces]


THOUGHTS = {
    "reasoning_content": [thought("Hm. "), thought("So."), *spelled("\n\n")],
    "reasoning": [thought("Hm. ", "reasoning"), thought("So.", "reasoning")],
    "inline": spelled("<th", "ink>\nHm. ", "So.\n</th", "ink>", "\n\n"),
    "unopened": spelled("Hm. ", "So.\n</th", "ink>", "\n\n"),
}


@pytest.fixture(params=THOUGHTS)
async def thinker(request, server):
    """It thinks whatever it is told, and takes no effort lower than `minimal`."""
    plain, greeting = [said("A", "stop")], [*THOUGHTS[request.param], said("Hi", "stop")]
    server.script = [plain, [listing(A=1)], plain, plain, (400, {}, "No such effort"), plain]
    server.script += [greeting, greeting]
    backend = connect(server)
    server.script = [
        [*THOUGHTS[request.param], *spelled("Par", "is", ". ", "Yes"), said("", "stop")]
    ]
    yield request.param, backend
    await backend.close()


async def test_a_thought_is_passed_on_however_the_server_sends_it(server, thinker):
    kind, backend = thinker
    earlier = {"role": "assistant", "content": "Rome", "reasoning_content": "Well."}
    prompt = ChatPrompt(messages=[earlier, *CHAT.messages], reasoning_effort="high")
    reply = await reply_to(backend, prompt, stop=(". ",), top_logprobs=0)
    assert "".join(delta.reasoning for delta in reply.deltas) == "Hm. So."
    assert (reply.text(), reply.finish_reason()) == ("Paris", "stop")
    assert [entry.token for delta in reply.deltas for entry in delta.logprobs] == ["Par", "is"]
    assert 0 < reply.finished.reasoning_tokens < reply.finished.completion_tokens
    sent = server.bodies[-1]
    assert (sent["reasoning_effort"], "stop" in sent) == ("high", False)
    assert (
        sent["messages"][0]["reasoning" if kind == "reasoning" else "reasoning_content"] == "Well."
    )


async def test_short_answers_ask_for_the_least_thought_that_the_server_takes(server, thinker):
    kind, backend = thinker
    reply = await reply_to(backend, CharacterPrompt(conversation={}, max_input_tokens=99))
    assert (reply.text(), server.bodies[-1]["reasoning_effort"]) == ("Paris. Yes", "minimal")
    server.script = [[*THOUGHTS[kind], said("", "length")]]
    with pytest.raises(InvalidRequestError, match="cannot turn its thinking off"):
        await result_of(backend, question(2))
    assert server.bodies[-1]["reasoning_effort"] == "minimal"


async def test_a_server_that_knows_no_effort_is_not_sent_one_unasked(server):
    plain = [said("A", "stop")]
    server.script = [plain, [listing(A=1)], plain, plain, *[(400, {}, "Unknown argument")] * 3]
    backend = connect(server)
    await reply_to(backend, CharacterPrompt(conversation={}, max_input_tokens=99), stop=("\n",))
    await backend.close()
    assert ("reasoning_effort" in server.bodies[-1], server.bodies[-1]["stop"]) == (False, ["\n"])


@pytest.mark.parametrize(
    ("effort", "level", "options"),
    [
        ("none", "none", {"enable_thinking": False, "thinking": False}),
        ("minimal", "low", {"enable_thinking": True, "thinking": True, "reasoning_effort": "low"}),
    ],
)
async def test_a_known_server_is_given_the_templates_switch(server, effort, level, options):
    server.owner = "vllm"
    backend = connect(server)
    await reply_to(backend, CHAT.model_copy(update={"reasoning_effort": effort}))
    await backend.close()
    sent = server.bodies[-1]
    assert (sent["reasoning_effort"], sent["chat_template_kwargs"]) == (level, options)


def question(options):
    listed = [{"id": str(number), "description": "Maybe"} for number in range(options)]
    return DecideRequest(state="Rain.", questions=[{"id": "q", "question": "?", "options": listed}])


async def test_a_label_that_is_not_listed_is_an_error_not_a_zero(server, backend):
    server.script = [[listing(A=0.2, B=0.1, _A=0.1, The=0.5)]] * 2
    (decision,) = (await result_of(backend, question(2))).decisions
    assert decision.probabilities == pytest.approx((0.75, 0.25))
    assert decision.label_mass == pytest.approx(0.4)
    with pytest.raises(InvalidRequestError, match="label C is not among the 4 likeliest"):
        await result_of(backend, question(3))
    with pytest.raises(InvalidRequestError, match="at most 20 options"):
        await result_of(backend, question(21))


async def test_without_logprobs_there_are_no_decisions(server):
    server.has_logprobs = False
    backend = connect(server)
    with pytest.raises(InvalidRequestError, match="gives no logprobs"):
        await result_of(backend, question(2))
    await backend.close()


def test_the_key_is_in_no_dump_or_message():
    remote = {"url": "https://example.com/v1/", "model": "big", "api_key": f"{KEY}\n"}
    spec = ReplicaSpec(name="big", remote=remote)
    assert KEY not in f"{spec!r} {spec} {spec.model_dump()} {spec.model_dump_json()}"
    assert ReplicaSpec.model_validate(spec.dump_with_secrets()) == spec
    for wrong in (
        {"api_key": f"{KEY} x"},
        {"url": f"https://me:{KEY}@example.com"},
        {"url": f"https://example.com?key={KEY}"},
        {"url": "example.com"},
    ):
        with pytest.raises(ValidationError) as raised:
            ReplicaSpec(name="big", remote=remote | wrong)
        assert KEY not in str(raised.value)
