"""The Responses API's routes, and a reply in its words, streamed or whole."""

import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Any, Literal

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.responses import Response

from paddock.errors import DatabaseUnavailableError, RouteNotFoundError
from paddock.fleet.fleet import Fleet
from paddock.http.responses import EventStream, may_stream, typed_event
from paddock.http.routing import CurrentCaller, CurrentState, RequestState, json_router
from paddock.protocols.blocks import Block, BlockReply, Step
from paddock.protocols.generation import chat
from paddock.protocols.openai.choices import chat_logprobs
from paddock.protocols.responses.request import (
    ITEM,
    Item,
    ItemReference,
    Json,
    ResponseRequest,
    chat_messages,
)
from paddock.protocols.responses.store import ResponseStore
from paddock.spec.base import Record
from paddock.spec.events import Started
from paddock.telemetry import get_logger

_ITEM_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}
# The events that carry a block's text, and the key that has the whole of it.
_TEXT_EVENTS = {
    "thought": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "call": ("function_call_arguments", "arguments"),
}
_ECHOED = {
    *("instructions", "previous_response_id", "store", "metadata", "max_output_tokens"),
    *("temperature", "top_p", "tools", "tool_choice", "parallel_tool_calls", "reasoning"),
}

log = get_logger(__name__)


class ResponseObject(BaseModel):
    """For the OpenAPI document. The request's settings come back too."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[Json]
    usage: Json
    store: bool
    seed: int | None


class DeletedResponse(Record):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


def response_routes(fleet: Fleet, store: ResponseStore) -> APIRouter:
    router = json_router("OpenAI")

    async def dereferenced(item: Item, owner: str) -> Item:
        if not isinstance(item, ItemReference):
            return item
        stored = await store.get(owner, item.id.split("_", 2)[-1], "input")
        for each in stored.response["output"]:
            if each["id"] == item.id:
                return ITEM.validate_python(each)
        raise RouteNotFoundError("That response has no item with that id.", param="input")

    @router.post(
        "/v1/responses",
        response_model=ResponseObject,
        responses=may_stream("OpenAI's `response.*` events", last="the whole response"),
    )
    async def create_response(body: ResponseRequest, state: CurrentState) -> Response:
        """Answer a conversation, which may go on from a stored response.

        Unless `store` is false, the conversation is kept for a day, for this user alone.
        """
        owner, history = state.caller.user, []
        if earlier := body.previous_response_id:
            history = (await store.get(owner, earlier, "previous_response_id")).messages
        history += chat_messages([await dereferenced(item, owner) for item in body.input])
        reply = BlockReply(chat(fleet, body.to_chat(history), state))
        writer = _Writer(body, reply, state)

        async def conclude() -> Json:
            response = writer.response()
            if body.store:
                said = chat_messages(map(ITEM.validate_python, response["output"]))
                user = body.user or body.safety_identifier
                try:
                    await store.add(owner, response, history + said, user)
                except DatabaseUnavailableError as error:  # the reply is still worth having
                    log.warning("a response was not stored", cause=error.message)
                    response["store"] = False
            return response

        if body.stream:
            return EventStream(writer.events(conclude), on_failure=writer.failure)
        await reply.finish()
        return JSONResponse(await conclude())

    @router.get("/v1/responses/{id}", response_model=ResponseObject)
    async def get_response(id: str, caller: CurrentCaller) -> Response:
        """Read a stored response of your own."""
        return JSONResponse((await store.get(caller.user, id)).response)

    @router.delete("/v1/responses/{id}")
    async def delete_response(id: str, caller: CurrentCaller) -> DeletedResponse:
        """Delete a stored response of your own."""
        await store.remove(caller.user, id)
        return DeletedResponse(id=id)

    return router


class _Writer:
    def __init__(self, asked: ResponseRequest, reply: BlockReply, state: RequestState) -> None:
        self._reply = reply
        self._state = state
        self._numbers = itertools.count()
        self._envelope = asked.model_dump(include=_ECHOED) | {
            "id": state.name_reply("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": state.model,
            "seed": state.seed,
            "error": None,
        }

    def response(self) -> Json:
        """As it stands."""
        state, ending = self._state, self._reply.finish_reason
        usage = {
            "input_tokens": state.prompt_tokens,
            "input_tokens_details": {"cached_tokens": state.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": state.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": state.reasoning_tokens},
            "total_tokens": state.prompt_tokens + state.completion_tokens,
        }
        is_cut = ending == "length"
        return self._envelope | {
            "status": "incomplete" if is_cut else "completed" if ending else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._item, self._reply.blocks)),
            "usage": usage if ending else None,
        }

    async def events(self, conclude: Callable[[], Awaitable[Json]]) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._reply.steps()) as steps:
            async for step in steps:
                if isinstance(step, Started):
                    begun = ("created", "in_progress")
                    yield b"".join(self._event(kind, response=self.response()) for kind in begun)
                else:
                    yield b"".join(self._step_events(step))
        response = await conclude()
        yield self._event(response["status"], response=response)

    def failure(self, body: Json) -> bytes:
        """Clients raise on `error`, and the specification has its fields beside the type."""
        fields = {name: body["error"][name] for name in ("code", "message", "param")}
        return typed_event(
            {"type": "error", "sequence_number": next(self._numbers)} | fields | body
        )

    def _step_events(self, step: Step) -> Iterator[bytes]:
        block, (name, key) = step.block, _TEXT_EVENTS[step.block.kind]
        place: Json = {"output_index": block.index}
        within = place | {"item_id": self._item_id(block)}
        within |= {} if block.kind == "call" else {"content_index": 0}
        scores = step.logprobs if step.what == "grow" else block.logprobs
        extra = {"logprobs": chat_logprobs(scores)["content"]} if block.kind == "text" else {}
        if step.what == "grow":
            yield self._event(f"{name}.delta", **within, **extra, delta=step.piece)
            return
        item = self._item(block)
        parts = item.get("content", ())
        if step.what == "open":
            empty: Json = item | {"status": "in_progress"} | ({"content": []} if parts else {})
            yield self._event("output_item.added", **place, item=empty)
            yield from (self._event("content_part.added", **within, part=part) for part in parts)
        else:
            yield self._event(f"{name}.done", **within, **extra, **{key: block.text})
            yield from (self._event("content_part.done", **within, part=part) for part in parts)
            yield self._event("output_item.done", **place, item=item)

    def _event(self, kind: str, **fields: Any) -> bytes:
        number = next(self._numbers)
        return typed_event({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _item_id(self, block: Block) -> str:
        """It holds the response's id, so that a reference to it needs no index."""
        return f"{_ITEM_PREFIXES[block.kind]}_{block.index}_{self._envelope['id']}"

    def _item(self, block: Block) -> Json:
        is_cut = self._reply.finish_reason == "length" and block is self._reply.blocks[-1]
        item: Json = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        if block.kind == "thought":
            thought = {"type": "reasoning_text", "text": block.text}
            return item | {"type": "reasoning", "summary": [], "content": [thought]}
        scores = chat_logprobs(block.logprobs)["content"]
        text = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}
        return item | {"type": "message", "role": "assistant", "content": [text]}
