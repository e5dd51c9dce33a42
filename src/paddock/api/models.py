"""The model list, in OpenAI's shape and TypeSafe's at once, since both ask the same path."""

from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter

from paddock.api.routing import RequestContext
from paddock.fleet.deployment import Deployment
from paddock.spec.replies import ModelCard

router = APIRouter(tags=["OpenAI"])


@router.get("/v1/models")
async def list_models(context: RequestContext) -> dict[str, Any]:
    """Every name that a request may give as its `model`: ids, repos and aliases."""
    named = {
        name: deployment
        for deployment in context.fleet.deployments()  # the newest with a repo takes its name
        for name in (deployment.name, deployment.model_repo, *deployment.aliases)
    }
    return {
        "object": "list",
        "data": [_card(name, deployment) for name, deployment in named.items()],
        "models": [_typesafe_card(name, deployment) for name, deployment in named.items()],
    }


@router.get("/v1/models/{model:path}")
async def get_model(model: str, context: RequestContext) -> ModelCard:
    deployment = context.resolve(model)
    return _card(model or deployment.name, deployment)


def _card(name: str, deployment: Deployment) -> ModelCard:
    return ModelCard(
        id=name,
        created=deployment.created,
        root=deployment.name,
        max_model_len=deployment.status.info.max_context,
    )


def _typesafe_card(name: str, deployment: Deployment) -> dict[str, str]:
    return {
        "name": name,
        "description": f"{deployment.model_repo} ({deployment.status.info.quantization})",
        "release_date": datetime.fromtimestamp(deployment.created, UTC).date().isoformat(),
    }
