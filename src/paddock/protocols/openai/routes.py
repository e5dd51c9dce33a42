"""OpenAI's routes. The model list is also in TypeSafe's shape, since both ask the same path."""

from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Literal

from fastapi import APIRouter
from starlette.responses import Response

from paddock.fleet.deployment import Deployment
from paddock.fleet.fleet import Fleet
from paddock.http.responses import may_stream
from paddock.http.routing import CurrentState, json_router
from paddock.protocols.generation import CHARACTER_SUFFIX, chat, complete
from paddock.protocols.openai.chat_request import ChatRequest
from paddock.protocols.openai.choices import ChatChoices, TextChoices, respond
from paddock.protocols.openai.parameters import CompletionRequest
from paddock.protocols.openai.response_schemas import ChatCompletion, Completion
from paddock.spec.base import Record
from paddock.spec.records import ModelCard


class TypeSafeCard(Record):
    name: str
    description: str
    release_date: date


class ModelList(Record):
    object: Literal["list"] = "list"
    data: list[ModelCard]
    models: list[TypeSafeCard]


def openai_routes(fleet: Fleet) -> APIRouter:
    router = json_router("OpenAI")

    @router.get("/v1/models")
    async def list_models(state: CurrentState) -> ModelList:
        """List every name that `model` takes: ids, repos and aliases.

        `data` is in OpenAI's shape, and `models` in TypeSafe's.
        """
        ids = {id: id for id in fleet.serving(None)}
        followed = {name: fleet.names.follow(name, state.caller) for name in fleet.names.aliases}
        aliases = {name: id for name, id in followed.items() if id != name}
        names = ids | fleet.given_names(state.caller) | aliases | ids
        named = {
            name: (id, members)
            for name, id in names.items()
            if (members := fleet.members(id)) and fleet.is_shown(id)
            if not state.caller.aliases or (name in aliases and name in state.caller.aliases)
        }
        return ModelList(
            data=[_card(name, id, members) for name, (id, members) in named.items()],
            models=[
                _typesafe_card(name, members[0])
                for name, (id, members) in named.items()
                if fleet.kind_of(id) == "chat"
            ],
        )

    @router.get("/v1/models/{model:path}")
    async def get_model(model: str, state: CurrentState) -> ModelCard:
        """Describe the model that a name leads to."""
        name = model.removesuffix(CHARACTER_SUFFIX)
        id = fleet.identify(name or None, state.caller, kind=None)
        fleet.resolve(id, kind=None)  # or it has no member to describe
        return _card(model or id, id, fleet.members(id))

    @router.post(
        "/v1/chat/completions",
        response_model=ChatCompletion,
        responses=may_stream("OpenAI's `chat.completion.chunk` events"),
    )
    async def create_chat_completion(body: ChatRequest, state: CurrentState) -> Response:
        """Answer a conversation.

        It is formatted by the chat template, or for `ID:character` by the submission's recipe.
        """
        wording = ChatChoices(logprobs=body.logprobs, older_calls=bool(body.functions))
        return await respond(chat(fleet, body, state), body.n, wording, body, state)

    @router.post(
        "/v1/completions",
        response_model=Completion,
        responses=may_stream("OpenAI's `text_completion` events"),
    )
    async def create_completion(body: CompletionRequest, state: CurrentState) -> Response:
        """Continue raw text or token ids."""
        wording = TextChoices(logprobs=body.logprobs is not None)
        choices = len(body.prompt) * body.n
        return await respond(complete(fleet, body, state), choices, wording, body, state)

    return router


def _card(name: str, id: str, members: Sequence[Deployment]) -> ModelCard:
    return ModelCard(
        id=name,
        created=int(max(member.listing.created for member in members)),
        root=id,
        max_model_len=min(member.status.info.max_context for member in members),
        kind=members[0].listing.kind,
    )


def _typesafe_card(name: str, deployment: Deployment) -> TypeSafeCard:
    return TypeSafeCard(
        name=name,
        description=f"{deployment.model_repo} ({deployment.status.info.quantization})",
        release_date=datetime.fromtimestamp(deployment.listing.created, UTC).date(),
    )
