"""The newer protocols' official clients, and a role-play front end, against a real model."""

import asyncio
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.support.checkpoints import SMOL
from tests.support.front_ends import CHAT_COMPLETION, TEXT_COMPLETION
from tests.support.scripted_front import KEY

pytestmark = pytest.mark.slow

QUESTION = "What is the weather in Paris?"
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Paris", "Oslo"]


def test_responses_stream_a_call_and_go_on_from_it(client):
    tool = {"type": "function", "name": "weather", "parameters": Place.model_json_schema()}
    usual = {"model": SMOL, "temperature": 0, "max_output_tokens": 48, "tools": [tool]}
    with client.responses.stream(
        input=QUESTION, tool_choice="required", parallel_tool_calls=False, **usual
    ) as stream:
        first = stream.get_final_response()
    [call] = first.output
    assert Place.model_validate_json(call.arguments).city == "Paris"
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    with client.responses.stream(
        input=[result], previous_response_id=first.id, tool_choice="none", **usual
    ) as stream:
        pieces = [each.delta for each in stream if each.type == "response.output_text.delta"]
    assert "sunny" in "".join(pieces).lower()
    parsed = client.responses.parse(model=SMOL, input=CAPITAL, text_format=Place, temperature=0)
    assert parsed.output_parsed == Place(city="Paris")


@pytest.mark.programs
def test_an_agent_runs_a_tool_and_takes_a_second_turn(server):
    import agents

    agents.set_tracing_disabled(True)  # or it reports to OpenAI
    asked = []

    @agents.function_tool
    def weather(city: Literal["Paris", "Oslo"]) -> str:
        asked.append(city)
        return "Sunny"

    async def converse():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=KEY) as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=200)
            agent = agents.Agent(
                name="Forecaster",
                model=agents.OpenAIResponsesModel(SMOL, client),
                tools=[weather],
                tool_use_behavior="stop_on_first_tool",
                model_settings=settings.resolve(
                    agents.ModelSettings(tool_choice="required", parallel_tool_calls=False)
                ),
            )
            first = agents.Runner.run_streamed(agent, QUESTION)
            events = [each.name async for each in first.stream_events() if hasattr(each, "name")]
            reporter = agent.clone(tools=[], model_settings=settings, output_type=Place)
            question = {"role": "user", "content": "Which city was that?"}
            second = agents.Runner.run_streamed(reporter, [*first.to_input_list(), question])
            async for _ in second.stream_events():
                pass
            return events, first.final_output, second.final_output

    assert asyncio.run(converse()) == (["tool_called", "tool_output"], "Sunny", Place(city="Paris"))
    assert asked == ["Paris"]


def test_anthropics_client_streams_a_call_counts_and_prefills(server):
    tools = [{"name": "weather", "input_schema": Place.model_json_schema()}]
    usual = {"model": SMOL, "max_tokens": 48, "extra_body": {"temperature": 0}}
    asked = {"messages": [{"role": "user", "content": QUESTION}], "tools": tools}
    with anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0) as client:
        choice = {"type": "any", "disable_parallel_tool_use": True}
        with client.messages.stream(**usual, **asked, tool_choice=choice) as stream:
            first = stream.get_final_message()
        [call] = first.content
        assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
        read = first.usage.input_tokens + first.usage.cache_read_input_tokens
        assert client.messages.count_tokens(model=SMOL, **asked).input_tokens == read
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
        asked["messages"] += [
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [result]},
        ]
        with client.messages.stream(**usual, **asked, tool_choice={"type": "none"}) as stream:
            assert "sunny" in "".join(stream.text_stream).lower()
        begun = [*CAPITAL, {"role": "assistant", "content": "The capital of France is"}]
        ended = client.messages.create(**usual, messages=begun, stop_sequences=["."])
        assert (ended.content[0].text, ended.stop_sequence) == (" Paris", ".")


@pytest.mark.parametrize("model", [SMOL, f"{SMOL}:character"])
def test_a_role_play_front_end_is_answered(http, model):
    more = {
        "model": model,
        "dry_multiplier": 0.8,
        "xtc_probability": 0.5,
        "seed": 1,
        "sampler_seed": 1,
    }
    assert http.post("/v1/completions", json=TEXT_COMPLETION | more).json()["choices"][0]["text"]
    answer = http.post("/v1/chat/completions", json=CHAT_COMPLETION | more).json()
    assert answer["choices"][0]["message"]["content"]


def test_dry_ends_a_loop(http):
    def repeats(**more):
        body = {"prompt": "I am a cat and " * 6, "temperature": 0, "max_tokens": 30} | more
        return (
            http.post("/v1/completions", json=body)
            .json()["choices"][0]["text"]
            .count("am a cat and")
        )

    assert repeats() >= 4
    assert repeats(dry_multiplier=0.8) <= 1


def test_tokens_are_the_tokenizers_own(http, smol_checkpoint):
    from tokenizers import Tokenizer

    text = "Héllo 世界<|im_end|>"
    expected = Tokenizer.from_file(str(smol_checkpoint / "tokenizer.json")).encode(text).ids
    found = http.post("/tokenize", json={"model": "", "prompt": text}).json()
    assert (found["tokens"], found["count"], found["max_model_len"]) == (
        expected,
        len(expected),
        1024,
    )
    assert http.post("/detokenize", json={"tokens": expected}).json() == {"prompt": text}
    assert http.post("/detokenize", json={"tokens": [10**9]}).status_code == 400
    chat = {"messages": CAPITAL, "max_tokens": 1}
    read = http.post("/v1/chat/completions", json=chat).json()["usage"]["prompt_tokens"]
    assert (
        len(http.post("/tokenize", json=chat | {"return_token_strs": True}).json()["token_strs"])
        == read
    )
