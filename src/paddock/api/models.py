"""The model list, in OpenAI's shape and TypeSafe's at once, since both ask the same path."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter

from paddock.api.openai.character import CHARACTER_SUFFIX
from paddock.api.routing import RequestContext
from paddock.fleet.deployment import Deployment
from paddock.spec.replies import ModelCard

router = APIRouter(tags=["OpenAI"])


@router.get("/v1/models")
async def list_models(context: RequestContext) -> dict[str, Any]:
    """Every name that a request may give as its `model`: ids, repos and aliases."""
    fleet = context.fleet
    ids = {id: id for id in fleet.serving()}
    names = ids | fleet.given_names(context.caller) | dict(fleet.roster.aliases) | ids
    named = {name: (id, members) for name, id in names.items() if (members := fleet.members(id))}
    return {
        "object": "list",
        "data": [_card(name, id, members) for name, (id, members) in named.items()],
        "models": [_typesafe_card(name, members[0]) for name, (_, members) in named.items()],
    }


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: RequestContext) -> ModelCard:
    name = model.removesuffix(CHARACTER_SUFFIX)
    context.resolve(name)  # or it has no member to describe
    id = context.fleet.identify(name or None, context.caller)
    return _card(model or id, id, context.fleet.members(id))


def _card(name: str, id: str, members: Sequence[Deployment]) -> ModelCard:
    return ModelCard(
        id=name,
        created=int(max(member.listing.created for member in members)),
        root=id,
        max_model_len=min(member.status.info.max_context for member in members),
    )


def _typesafe_card(name: str, deployment: Deployment) -> dict[str, str]:
    return {
        "name": name,
        "description": f"{deployment.model_repo} ({deployment.status.info.quantization})",
        "release_date": f"{datetime.fromtimestamp(deployment.listing.created, UTC):%Y-%m-%d}",
    }
