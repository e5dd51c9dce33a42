"""The Responses API, through the official client, over a scripted model."""

import json

import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from paddock.db.expiry import delete_expired
from paddock.errors import NumericalError
from paddock.protocols.responses import store
from paddock.spec.keys import KeyGrant
from tests.support.scripted_front import CALLING, HANG, STARTED, THINKING, http_client, saying

TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object"}, "strict": True}


def said(front):
    return [(each.role, each.content) for each in front.service.requests[-1].prompt.messages]


def test_every_event_is_as_the_specification_has_it_and_they_join_to_the_response(front):
    front.service.script = CALLING
    body = {"input": "Hi", "tools": [TOOL], "stream": True}
    lines = front.http.post("/v1/responses", json=body).text.split("\n\n")[:-1]
    events = [json.loads(each.partition("\ndata: ")[2]) for each in lines]
    assert [each.partition("\n")[0] for each in lines] == [f"event: {e['type']}" for e in events]
    parsed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [each.sequence_number for each in parsed] == list(range(len(parsed)))
    done = [each["item"] for each in events if each["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert [each["type"] for each in done] == ["reasoning", "message", *["function_call"] * 2]
    pieces = [e["delta"] for e in events if e["type"].endswith("function_call_arguments.delta")]
    assert "".join(pieces) == done[2]["arguments"] + done[3]["arguments"] == '{"city": "Oslo"}{}'


@pytest.mark.parametrize("how", ["by id", "whole", "by reference"])
def test_a_conversation_goes_on_with_its_thought_and_calls(front, client, how):
    front.service.script = CALLING
    first = client.responses.create(model="default", input="Hi", instructions="Old.", tools=[TOOL])
    results = [{"type": "function_call_output", "call_id": id, "output": "Sun"} for id in "ab"]
    user = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    more = {
        "by id": {"previous_response_id": first.id, "input": results},
        "whole": {"input": [user, *first.output, *results]},
        "by reference": {"input": [user, *({"id": each.id} for each in first.output), *results]},
    }
    client.responses.create(model="default", instructions="New.", **more[how])
    assert said(front)[:3] == [("system", "New."), ("user", "Hi"), ("assistant", "One moment.")]
    _, _, turn, *answers = front.service.requests[-1].prompt.messages
    assert (turn.reasoning_content, turn.tool_calls[0].arguments) == ("Hmm.", '{"city": "Oslo"}')
    assert [each.tool_call_id for each in answers] == [each.id for each in turn.tool_calls]


def test_a_stored_response_is_its_own_users_until_it_is_deleted(front, client):
    made = client.responses.create(model="default", input="My secret.")
    assert client.responses.retrieve(made.id) == made
    key = front.call(front.platform.keys.create(KeyGrant(user="other", role="admin"))).key
    with http_client(front.url, key) as other:
        for body in ({"previous_response_id": made.id}, {"input": [{"id": made.output[0].id}]}):
            assert other.post("/v1/responses", json={"input": "Hi"} | body).status_code == 404
        for method in ("GET", "DELETE"):
            assert other.request(method, f"/v1/responses/{made.id}").status_code == 404
    client.responses.delete(made.id)
    for id in (made.id, client.responses.create(model="default", input="Hi", store=False).id):
        with pytest.raises(openai.NotFoundError, match="lasts a day"):
            client.responses.create(model="default", input="Hi", previous_response_id=id)


@pytest.mark.anyio
async def test_stored_responses_expire_and_a_users_oldest_make_room(platform, monkeypatch):
    kept, ids = platform.responses, [f"resp-{number:016}-m" for number in range(4)]

    async def left():
        return await platform.db.read(lambda s: {row.id for row in s.query(store.ResponseRow)})

    monkeypatch.setattr(store, "MAX_BYTES_A_USER", 2500)
    for owner, id in zip("baaa", ids, strict=True):
        await kept.add(owner, {"id": id}, [{"content": "x" * 1000}])
    assert await left() == {ids[0], *ids[2:]}
    monkeypatch.setattr(store, "KEEP_SECONDS", -1)
    await kept.add("c", {"id": ids[1]}, [])
    await delete_expired(platform.db)
    assert await left() == {ids[0], *ids[2:]}


def test_settings_reach_the_model(front, client):
    front.service.script = THINKING
    response = client.responses.create(
        model="default",
        input="Hi",
        max_output_tokens=7,
        temperature=0.25,
        reasoning={"effort": "xhigh", "summary": "auto"},
        text={"format": {"type": "json_schema", "name": "a", "schema": {"type": "array"}}},
        tools=[TOOL, TOOL | {"name": "time"}],
        tool_choice={"type": "function", "name": "time"},
    )
    asked = front.service.requests[-1]
    assert (asked.max_tokens, asked.sampling.temperature) == (7, 0.25)
    assert (asked.prompt.reasoning_effort, asked.prompt.forced_tool) == ("high", "time")
    assert asked.json_schema == {"type": "array"}
    assert (response.output_text, response.output[0].content[0].text) == ("Paris", "Let me see.")
    assert response.usage.output_tokens_details.reasoning_tokens == 2


def test_a_reply_that_runs_out_is_incomplete(front, client):
    *begun, last, finished = saying("Hi")
    front.service.script = [*begun, last.model_copy(update={"finish_reason": "length"}), finished]
    *_, ending = client.responses.create(model="default", input="Hi", stream=True)
    assert (ending.type, ending.response.output[0].status) == ("response.incomplete", "incomplete")
    assert ending.response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]\.type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "an image"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**{"model": "default", "input": "Hi"} | fields)


def test_a_late_failure_is_raised_and_leaving_cancels(front, client):
    front.service.script = [STARTED, NumericalError("NaN.")]
    with pytest.raises(openai.APIError, match="NaN"):
        list(client.responses.create(model="default", input="Hi", stream=True))
    front.service.script = [STARTED, HANG]
    with client.responses.create(model="default", input="Hi", stream=True) as stream:
        next(stream)
    front.wait_until_idle()
