"""Nodes, resources and replicas."""

from fastapi import APIRouter, Request, Response

from paddock.api.routing import RequestContext
from paddock.web.paging import Paging
from paddock.web.rendering import render

router = APIRouter()


@router.get("/cluster")
async def cluster(request: Request, context: RequestContext) -> Response:
    context.caller.require("admin", "see the cluster")
    report = await context.platform.runtime.report()
    paging = Paging.asked(request.query_params, len(report.models))
    return render(request, "cluster", context.caller, report=report, paging=paging)
