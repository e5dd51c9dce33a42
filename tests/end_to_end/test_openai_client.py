import json
import math
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL

# The client calls the completions route deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def asking(text, **fields):
    messages = [{"role": "user", "content": text}]
    return {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 24} | fields


def streamed_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_the_stream_is_sensible_and_equals_the_plain_answer(client):
    ask = asking("What is the capital of France?")
    plain = client.chat.completions.create(**ask)
    options = {"include_usage": True}
    chunks = list(client.chat.completions.create(**ask, stream=True, stream_options=options))
    assert "Paris" in plain.choices[0].message.content
    assert streamed_text(chunks) == plain.choices[0].message.content
    assert chunks[-1].usage.total_tokens == plain.usage.total_tokens


def test_a_conversation_reuses_its_earlier_turns(client):
    ask = asking("Remember this list: " + ", ".join(map(str, range(60))), max_tokens=4)
    first = client.chat.completions.create(**ask)
    ask["messages"] += [first.choices[0].message, {"role": "user", "content": "Thanks."}]
    usage = client.chat.completions.create(**ask).usage
    assert first.usage.prompt_tokens / 2 < usage.prompt_tokens_details.cached_tokens
    assert usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def test_seeded_choices_differ_and_repeat_and_the_prompt_counts_once(client):
    ask = asking("Invent a name for a ship.", temperature=1, seed=7, max_tokens=8)
    ask["extra_body"] = {"ignore_eos": True, "top_k": -1, "min_p": 0.01}
    first, again = (client.chat.completions.create(**ask, n=3) for _ in range(2))
    texts = [choice.message.content for choice in first.choices]
    assert len(set(texts)) == 3
    assert texts == [choice.message.content for choice in again.choices]
    assert first.usage.prompt_tokens == client.chat.completions.create(**ask).usage.prompt_tokens
    assert first.usage.completion_tokens == 24


def test_no_part_of_a_stop_string_is_streamed(client):
    ask = asking("What is the capital of France?")
    whole = client.chat.completions.create(**ask).choices[0].message.content
    stop = whole[7:15]
    chunks = list(client.chat.completions.create(**ask, stop=stop, stream=True))
    assert streamed_text(chunks) == whole[: whole.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_chat_logprobs_spell_the_answer(client):
    ask = asking("Say hello.", max_tokens=3, logprobs=True, top_logprobs=2)
    (choice,) = client.chat.completions.create(**ask).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert [token.top_logprobs[0].logprob for token in tokens] == [t.logprob for t in tokens]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_cached_or_not(client, max_tokens):
    prompt = f"{max_tokens} 🦓 " + "The zebra crossed the road. " * 20
    ask = {"model": SMOL, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
    first, again = (client.completions.create(**ask, echo=True, logprobs=1) for _ in range(2))
    (choice,) = first.choices
    none, *scores = choice.logprobs.token_logprobs
    assert choice.text.startswith(prompt)
    assert none is None
    assert len(scores) == first.usage.total_tokens - 1
    assert all(math.isfinite(score) for score in scores)
    assert choice.logprobs.text_offset[choice.logprobs.tokens.index(" road")] == prompt.index(
        " road"
    )
    assert again.choices == first.choices


def test_a_list_of_prompts_answers_as_each_does_alone(client):
    def complete(prompt):
        reply = client.completions.create(model=SMOL, prompt=prompt, temperature=0, max_tokens=5)
        return [choice.text for choice in reply.choices]

    assert complete(["One, two,", "Once upon"]) == complete("One, two,") + complete("Once upon")
    assert complete([[504, 905], [300]]) == complete([504, 905]) + complete([300])
    with pytest.raises(openai.BadRequestError, match="token id"):
        complete([[504], [10**9]])


def test_the_edge_of_the_context(client):
    for length in (1024, 1025):
        with pytest.raises(openai.BadRequestError, match=f"{length} tokens.* 1024") as caught:
            client.completions.create(model=SMOL, prompt=[504] * length, stream=True)
        assert caught.value.code == "context_length_exceeded"
    nearly_full = {"model": SMOL, "prompt": [504] * 1020, "extra_body": {"ignore_eos": True}}
    assert client.completions.create(**nearly_full).usage.completion_tokens == 4
    with pytest.raises(openai.BadRequestError):
        client.completions.create(**nearly_full, max_tokens=5)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's, on a parsed message
def test_a_schema_gives_an_object_of_that_class(client):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]
        coastal: bool

    ask = asking("What is the capital of France?", max_tokens=64, response_format=Capital)
    message = client.chat.completions.parse(**ask).choices[0].message
    assert isinstance(message.parsed, Capital)
    with client.chat.completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed
    ask["messages"] += [message, {"role": "user", "content": "And of Norway?"}]
    assert client.chat.completions.parse(**ask).choices[0].message.parsed


def test_a_tool_is_called_streamed_or_not_and_its_result_is_accepted(client):
    ask = asking("What is the weather in Paris?", tools=[WEATHER], max_tokens=64)
    forced = ask | {"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}
    (choice,) = client.chat.completions.create(**forced).choices
    call = choice.message.tool_calls[0]
    assert json.loads(call.function.arguments).keys() == {"city"}
    with client.chat.completions.stream(**forced) as stream:
        streamed = stream.get_final_completion().choices[0].message.tool_calls[0]
    assert (streamed.function.name, streamed.function.arguments) == (
        "get_weather",
        call.function.arguments,
    )
    ask["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
    assert client.chat.completions.create(**ask, tool_choice="none").choices[0].message.content
