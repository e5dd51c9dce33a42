"""What every backend does, or refuses as its capabilities say."""

import asyncio
import json
from contextlib import AsyncExitStack, aclosing

import pytest
from tokenizers import Tokenizer

from paddock.backends.choose import open_backend
from paddock.backends.protocol import result_of
from paddock.errors import ContextLengthError, DecisionTooLargeError, InvalidRequestError
from paddock.runtimes.local.replicas import ReplicaProcess
from paddock.spec.deployment import EngineOptions, ReplicaSpec
from paddock.spec.events import Delta
from paddock.spec.requests import CharacterPrompt, ChatPrompt, ClassifyRequest, DecideRequest
from tests.support.backends import GpuMachine, build_artifact, reply_to, request_for
from tests.support.checkpoints import transformers_logits
from tests.support.engines import log_softmax
from tests.support.llama_server import running_llama_server

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

STORY = "The keeper climbed the stairs of the lighthouse, and lit the lamp. "
CHAT = ChatPrompt(messages=[{"role": "user", "content": "Tell me about the sea."}])
CONVERSATION = {
    "memory": "Ada keeps a lighthouse.",
    "bot_name": "Ada",
    "chat_history": [{"sender": "user", "message": "Good evening."}],
}
OPTIONS = [{"id": "yes", "description": "Yes"}, {"id": "no", "description": "No"}]
QUESTIONS = [
    {"id": topic, "question": f"Is there a {topic}?", "options": OPTIONS}
    for topic in ("lamp", "dog", "keeper")
]


@pytest.fixture(
    scope="module",
    params=[
        *("native", "replica", "transformers", "vllm"),
        pytest.param("openai", marks=pytest.mark.programs),
    ],
)
async def backend(request, tiny_checkpoint, tmp_path_factory):
    """transformers takes a GPU if there is one."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    native = build_artifact(
        tiny_checkpoint, folder / "native", backend="native", quantization="bf16"
    )
    async with AsyncExitStack() as stack:
        where = {"artifact": native}
        if name == "openai":
            smol = request.getfixturevalue("smol_checkpoint")
            where = {"remote": stack.enter_context(running_llama_server(smol, folder))}
        elif name in ("transformers", "vllm"):
            stored = build_artifact(tiny_checkpoint, folder / "stored", backend="transformers")
            where = {"artifact": stored, "backend": name}
        if name == "vllm":
            GpuMachine(folder, stack.enter_context(pytest.MonkeyPatch.context()), native)
        spec = ReplicaSpec(name=name, engine=EngineOptions(threads=1), **where)
        if name == "replica":
            replica = await ReplicaProcess.start(spec)
            stack.push_async_callback(replica.stop)
            yield replica.client
        else:
            opened = open_backend(spec)
            stack.push_async_callback(opened.close)
            yield opened


@pytest.fixture
async def info(backend):
    """Whatever a test did, the backend must come to rest after it."""
    yield (await backend.status()).info
    await at_rest(backend)


async def at_rest(backend):
    async with asyncio.timeout(60):
        while True:
            load = (await backend.status()).load
            if not (load.running_sequences or load.waiting_sequences or load.kv_pages_in_use):
                return
            await asyncio.sleep(0.01)


async def test_it_describes_itself(info):
    assert info.max_context == 2048
    assert info.parameters > 100_000
    assert info.labels == ()
    assert info.capabilities.logprobs
    assert info.capabilities.raw_completion
    assert info.capabilities.constrained_output


@pytest.mark.parametrize("prompt", [STORY, CHAT], ids=["text", "chat"])
async def test_a_reply_runs_to_its_length_and_is_counted(backend, info, prompt):
    reply = await reply_to(backend, prompt, max_tokens=5, ignore_eos=True)
    assert reply.text()
    assert [delta.finish_reason for delta in reply.deltas if delta.finish_reason] == ["length"]
    assert reply.finish_reason() == "length"
    assert reply.finished.completion_tokens == 5
    assert reply.finished.prompt_tokens > 10
    assert reply.finished.first_token_seconds > 0
    plain = await reply_to(backend, prompt, max_tokens=5, ignore_eos=True, stream=False)
    assert plain.text() == reply.text()


async def test_a_cached_prefix_is_found_only_with_its_own_salt(backend, info):
    async def cached(salt):
        reply = await reply_to(backend, "Secret. " + STORY * 16, max_tokens=1, cache_salt=salt)
        return reply.finished.cached_tokens

    async def computed(salt):
        request = DecideRequest(state=STORY * 16, questions=QUESTIONS[:1], cache_salt=salt)
        return (await result_of(backend, request)).computed_tokens

    assert (await cached("ada"), await cached("bob")) == (0, 0)
    # llama.cpp has no salt, and vLLM counts too late.
    assert (await cached("ada") > 0) == (info.backend in ("native", "transformers"))
    assert await computed("ada") == await computed("bob")


async def test_seeded_candidates_differ_and_repeat(backend, info):
    options = {"candidates": 3, "sampling": {"seed": 5, "top_k": 40}, "ignore_eos": True}
    first, second = [await reply_to(backend, STORY, **options) for _ in range(2)]
    alone = await reply_to(backend, STORY, max_tokens=1)
    assert len({first.text(i) for i in range(3)}) == 3
    assert first.finished.completion_tokens == 18
    assert first.finished.prompt_tokens == alone.finished.prompt_tokens
    if info.capabilities.deterministic:
        assert [second.text(i) for i in range(3)] == [first.text(i) for i in range(3)]


async def test_greedy_candidates_agree(backend, info):
    reply = await reply_to(backend, candidates=2, max_tokens=3)
    assert reply.text(0) == reply.text(1)


async def test_a_stop_string_ends_the_reply_and_is_left_out(backend, info):
    whole = (await reply_to(backend, max_tokens=16, ignore_eos=True)).text()
    stop = next(letter for letter in whole[3:] if letter.isascii() and letter.isalpha())
    reply = await reply_to(backend, max_tokens=16, ignore_eos=True, stop=[stop])
    assert reply.text() == whole.partition(stop)[0]
    assert reply.finish_reason() == "stop"


async def test_the_end_token_stops_a_reply(backend, info):
    reply = await reply_to(backend, CHAT, sampling={"logit_bias": {2: 100}})
    assert (reply.text(), reply.finish_reason()) == ("", "stop")


async def test_logprobs_list_the_likeliest_first(backend, info):
    entries = (await reply_to(backend, max_tokens=3, top_logprobs=4)).logprobs()
    assert len(entries) == 3
    for entry in entries:
        listed = [other.logprob for other in entry.top]
        assert len(listed) == 4
        assert listed == sorted(listed, reverse=True)
        assert (entry.raw, entry.logprob) == (entry.top[0].raw, pytest.approx(listed[0]))


async def test_an_echoed_prompt_has_the_scores_of_a_plain_pass(backend, info, tiny_checkpoint):
    options = {"max_tokens": 0, "echo": True, "top_logprobs": 1}
    if info.backend == "openai":
        with pytest.raises(InvalidRequestError, match="cannot echo"):
            await reply_to(backend, STORY, **options)
        return
    text = STORY * 6
    reply = await reply_to(backend, text, **options)
    ids = Tokenizer.from_file(str(tiny_checkpoint / "tokenizer.json")).encode(text).ids
    expected = log_softmax(transformers_logits(tiny_checkpoint, [ids])[0])
    assert reply.text() == text
    assert [entry.logprob for entry in reply.logprobs()] == pytest.approx(
        [None, *expected[range(len(ids) - 1), ids[1:]]], abs=0.15
    )


async def test_a_schema_is_followed(backend, info):
    schema = {
        "type": "object",
        "properties": {"sea": {"enum": ["calm", "rough"]}},
        "required": ["sea"],
        "additionalProperties": False,
    }
    reply = await reply_to(backend, CHAT, json_schema=schema, max_tokens=200)
    assert json.loads(reply.text()) in ({"sea": "calm"}, {"sea": "rough"})
    assert reply.finish_reason() == "stop"


async def test_json_mode_gives_an_object(backend, info, tiny_checkpoint, request):
    """Random weights would never close it, so they are given a taste for quotes and braces."""
    folder = request.getfixturevalue("smol_checkpoint") if info.backend == "openai" else None
    tokenizer = Tokenizer.from_file(str((folder or tiny_checkpoint) / "tokenizer.json"))
    taste = {
        tokenizer.token_to_id(mark): bias
        for mark, bias in (('"', 100), ("}", 75), (":", 50), ("{", 25))
    }
    sampling = {"temperature": 0, "logit_bias": taste}
    reply = await reply_to(
        backend, CHAT, json_schema={"type": "object"}, sampling=sampling, max_tokens=100
    )
    assert isinstance(json.loads(reply.text()), dict)
    assert reply.finish_reason() == "stop"


async def test_a_forced_tool_is_called_or_tools_are_refused(backend, info):
    nothing = {"type": "object", "properties": {}, "additionalProperties": False}
    prompt = {**dict(CHAT), "tools": [{"name": "tide", "parameters": nothing}]}
    prompt |= {"forced_tool": "tide", "parallel_tool_calls": False}
    if info.backend == "openai":  # this model's template has no place for tools
        with pytest.raises(InvalidRequestError, match="cannot show tools"):
            await reply_to(backend, prompt)
        return
    reply = await reply_to(backend, prompt, max_tokens=200)
    calls = [call for delta in reply.deltas for call in delta.tool_calls]
    assert (calls[0].name, reply.finish_reason()) == ("tide", "tool_calls")
    assert json.loads("".join(call.arguments for call in calls)) == {}


@pytest.mark.parametrize("formatter", [None, {}], ids=["template", "formatter"])
async def test_a_character_turn_says_what_the_model_read(backend, info, formatter):
    prompt = CharacterPrompt(conversation=CONVERSATION, formatter=formatter, max_input_tokens=256)
    reply = await reply_to(backend, prompt, max_tokens=2, ignore_eos=True)
    assert "Ada keeps a lighthouse." in reply.started.model_input
    assert "Good evening." in reply.started.model_input
    assert reply.started.dropped.messages == 0
    assert reply.finished.completion_tokens == 2


@pytest.mark.parametrize(
    ("prompt", "refusal"),
    [(STORY * 400, ContextLengthError), ("", InvalidRequestError)],
    ids=["long", "empty"],
)
async def test_a_refusal_comes_before_the_first_event(backend, info, prompt, refusal):
    with pytest.raises(refusal):
        await anext(backend.call(request_for(prompt)))


async def test_closing_a_stream_cancels_it(backend, info):
    request = request_for(max_tokens=1000, ignore_eos=True, candidates=2)
    before = (await backend.status()).load.steps_total
    async with aclosing(backend.call(request)) as events:
        async for event in events:
            if isinstance(event, Delta):
                break
    await at_rest(backend)
    assert (await backend.status()).load.steps_total - before < 1000
    assert (await reply_to(backend, max_tokens=2)).finished.completion_tokens == 2


async def test_requests_at_once_each_get_their_own_answer(backend, info):
    prompts = ["The capital of France is", "One, two, three,", "Once upon a"]
    alone = [(await reply_to(backend, prompt, max_tokens=2)).text() for prompt in prompts]
    together = await asyncio.gather(*(reply_to(backend, p, max_tokens=2) for p in prompts))
    assert [reply.text() for reply in together] == alone


async def test_questions_share_their_state(backend, info):
    state = "It was a dark night. " + STORY * (4 if info.backend == "openai" else 30)
    result = await result_of(backend, DecideRequest(state=state, questions=QUESTIONS))
    assert [decision.id for decision in result.decisions] == ["lamp", "dog", "keeper"]
    for decision in result.decisions:
        assert sum(decision.probabilities) == pytest.approx(1)
        assert decision.top == ("yes", "no")[decision.probabilities[1] > 0.5]
        assert 0 < decision.label_mass <= 1
    assert result.computed_tokens < sum(decision.input_tokens for decision in result.decisions)

    (alone,) = (
        await result_of(backend, DecideRequest(state=state, questions=QUESTIONS[1:2]))
    ).decisions
    assert alone.prompt_sha256 == result.decisions[1].prompt_sha256
    tolerance = 0 if info.capabilities.deterministic else 0.02
    expected = pytest.approx(result.decisions[1].probabilities, rel=0, abs=tolerance)
    assert alone.probabilities == expected


async def test_debiasing_makes_the_order_of_options_irrelevant(backend, info):
    turned = {**QUESTIONS[0], "options": OPTIONS[::-1]}
    request = DecideRequest(state=STORY, questions=[QUESTIONS[0], turned], debias=True)
    first, second = (await result_of(backend, request)).decisions
    assert first.probabilities == pytest.approx(second.probabilities[::-1], abs=0.02)


async def test_a_state_past_the_context_is_refused(backend, info):
    with pytest.raises(DecisionTooLargeError, match="2048"):
        await result_of(backend, DecideRequest(state=STORY * 400, questions=QUESTIONS))


async def test_a_model_that_generates_is_no_reward_model(backend, info):
    with pytest.raises(InvalidRequestError, match="reward model"):
        await result_of(backend, ClassifyRequest(conversation=CONVERSATION, replies=["Hello."]))
