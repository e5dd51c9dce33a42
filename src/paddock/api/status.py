"""Health, readiness and metrics. All read cached status, so they answer under any load."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from paddock.api.routing import RequestContext
from paddock.errors import ModelNotFoundError, UnavailableError
from paddock.fleet.deployment import Deployment
from paddock.spec.base import Record
from paddock.spec.replies import Health, ModelHealth

router = APIRouter(tags=["Operations"])

_GIB = 1024**3


class Readiness(Record):
    ready: bool


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(context: RequestContext) -> Health:
    """Describe the server's limits and its default model.

    It answers 200 whenever the server is up.
    """
    options, ready = context.options, context.fleet.ready
    try:
        deployment = context.fleet.resolve(None)
    except (UnavailableError, ModelNotFoundError):
        return Health(ready=ready, max_decisions=options.max_decisions, max_queue=options.max_queue)
    return Health(
        ready=ready,
        max_tokens=deployment.status.info.max_context,
        max_decisions=options.max_decisions,
        max_queue=deployment.max_queue,
        model=_describe(deployment),
    )


@router.head("/ready", include_in_schema=False)
@router.get("/ready")
async def ready(context: RequestContext) -> Readiness:
    """Say whether the pinned models serve.

    It answers 503 while one starts or restarts, and while the server drains.
    """
    if not context.fleet.ready:
        raise UnavailableError("The server is starting or stopping. Its log has the progress.")
    return Readiness(ready=True)


@router.get(
    "/metrics",
    response_class=Response,
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(context: RequestContext) -> Response:
    """Give the metrics, in Prometheus's text format."""
    return Response(generate_latest(context.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _describe(deployment: Deployment) -> ModelHealth:
    info, load = deployment.status.info, deployment.status.load
    shown = set(ModelHealth.model_fields)
    return ModelHealth(
        id=deployment.name,
        loaded=deployment.loaded,
        model_repo=deployment.model_repo,
        reserved_gib=round(load.reserved_bytes / _GIB, 4),
        max_reserved_gib=round(load.max_reserved_bytes / _GIB, 4),
        requests_in_flight=deployment.in_flight,
        restarts=deployment.restarts,
        **info.model_dump(include=shown),
        **load.model_dump(include=shown),
    )
