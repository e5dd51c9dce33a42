"""What an OpenAI request becomes, and what is refused."""

import pytest

from paddock.spec.requests import TextPrompt, TokenPrompt
from paddock.spec.sampling import Sampling
from tests.support.scripted_front import CHAT

TOOL = {"type": "function", "function": {"name": "f", "parameters": {}, "strict": True}}


def with_part(kind):
    return {"messages": [{"role": "user", "content": [{"type": kind, kind: {"url": "data:,"}}]}]}


def converted(front, path="/v1/chat/completions", base=CHAT, **fields):
    response = front.http.post(path, json=base | fields)
    assert response.status_code == 200, response.text
    return front.service.requests[-1]


def test_sampling_reaches_the_backend(front):
    sampling = Sampling(
        temperature=0.5,
        top_k=7,
        top_p=0.9,
        min_p=0.1,
        presence_penalty=1,
        frequency_penalty=-1,
        repetition_penalty=1.2,
        logit_bias={3: -100},
        seed=4,
    )
    request = converted(front, **sampling.model_dump(mode="json"), stop="x", ignore_eos=True)
    assert (request.sampling, request.stop, request.ignore_eos) == (sampling, ("x",), True)


def test_the_backend_hears_whether_the_reply_is_streamed(front):
    assert not converted(front).stream
    assert converted(front, stream=True).stream


@pytest.mark.parametrize(
    "fields",
    [
        {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"},
        {"temperature": None, "tools": None, "stop": None, "audio": None, "unheard_of": None},
        {"top_k": -1, "stop": [""], "tools": [], "modalities": ["text"], "logprobs": False},
        {"min_tokens": 0, "typical_p": 1.0, "echo": False},
        {"response_format": {"type": "text"}, "model": "org/model", "top_logprobs": 0},
    ],
)
def test_harmless_parameters_change_nothing(front, fields):
    given = {"top_k": 0} if "top_k" in fields else {}  # which the model's default must not replace
    assert converted(front, seed=1, **fields) == converted(front, seed=1, **given)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temprature": 0}, "temprature"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"thinking": True}}, "disagree"),
        ({"messages": [{"role": "user", "content": "a", "reasoning": "b"}]}, "Only an assistant"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_k": -2}, "top_k"),
        ({"sampler_seed": 2**64}, "sampler_seed"),
        ({"n": 65}, "n"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        (with_part("image_url"), "content[0]: This part is an image, and Paddock reads no media"),
        (with_part("input_audio"), "This part is audio"),
        (with_part("file"), "This part is a file"),
        (with_part("widget"), "type 'widget' cannot be read"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"tool_choice": "required"}, "no `tools`"),
        ({"tools": [TOOL, TOOL]}, "same name"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "names g"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(front, fields, named):
    response = front.http.post("/v1/chat/completions", json=CHAT | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert not front.service.requests


def test_roles_parts_and_template_options(front):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    request = converted(
        front,
        messages=[{"role": "developer", "content": parts}],
        max_completion_tokens=9,
        chat_template_kwargs={"enable_thinking": False},
    )
    (message,) = request.prompt.messages
    assert (message.role, message.content, request.max_tokens) == ("system", "a\nb", 9)
    assert request.prompt.template_options == {"enable_thinking": False}


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning"])
def test_an_effort_and_earlier_thoughts_reach_the_backend(front, key):
    messages = [{"role": "assistant", "content": "Paris", key: "Hm."}, *CHAT["messages"]]
    prompt = converted(front, messages=messages, reasoning_effort="low").prompt
    assert (prompt.messages[0].reasoning_content, prompt.reasoning_effort) == ("Hm.", "low")


def test_formats_and_tools(front):
    assert converted(front, response_format={"type": "json_object"}).json_schema == {
        "type": "object"
    }
    named = {"name": "n", "strict": True, "schema": {"const": None}}
    request = converted(front, response_format={"type": "json_schema", "json_schema": named})
    assert request.json_schema == {"const": None}
    prompt = converted(front, tools=[TOOL], tool_choice=TOOL, parallel_tool_calls=False).prompt
    assert (prompt.tools[0].name, prompt.forced_tool, prompt.parallel_tool_calls) == (
        "f",
        "f",
        False,
    )


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("a", [TextPrompt(text="a")]),
        (["1", "2"], [TextPrompt(text="1"), TextPrompt(text="2")]),
        ([1, 2], [TokenPrompt(token_ids=(1, 2))]),
        ([[1], [2]], [TokenPrompt(token_ids=(1,)), TokenPrompt(token_ids=(2,))]),
    ],
)
def test_the_four_forms_of_prompt(front, prompt, expected):
    last = converted(front, "/v1/completions", {"prompt": prompt})
    assert [request.prompt for request in front.service.requests] == expected
    assert last.max_tokens == 16


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": []},
        {"prompt": [True]},
        {"prompt": ["a", 1]},
        {"prompt": ["a"] * 65, "n": 2},
        {"prompt": "a", "suffix": "b"},
        {"prompt": "a", "best_of": 2},
        {"prompt": "a", "n": 64, "logprobs": 20, "max_tokens": 1000},
    ],
)
def test_completions_that_are_refused(front, fields):
    assert front.http.post("/v1/completions", json=fields).status_code == 400
