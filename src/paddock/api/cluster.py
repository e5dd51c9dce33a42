"""Where the replicas run."""

from fastapi import APIRouter

from paddock.api.routing import JsonRoute, RequestContext
from paddock.spec.cluster import ClusterReport

router = APIRouter(tags=["Operations"], route_class=JsonRoute)


@router.get("/cluster")
async def cluster(context: RequestContext) -> ClusterReport:
    """Describe the cluster.

    It takes an admin. It has nodes by type, resource use, unmet demand and each model's replicas.
    """
    context.caller.require("admin", "see the cluster")
    return await context.platform.runtime.report()
