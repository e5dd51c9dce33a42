"""Takes a model's folder from a developer."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.requests import ClientDisconnect

from paddock.api.exchange import CLIENT_LEFT
from paddock.api.guards.body import UPLOAD_PATH
from paddock.api.routing import RequestContext
from paddock.errors import InvalidRequestError
from paddock.jobs.uploads import check_allowance, receive_upload
from paddock.spec.uploads import Upload

router = APIRouter(tags=["Submissions"])


@router.get(f"{UPLOAD_PATH}/allowance")
async def allowance(
    context: RequestContext, nbytes: Annotated[int, Query(ge=0, lt=2**63)] = 0
) -> dict[str, int]:
    """Refuses as an upload of that size would be refused, before any of it is sent."""
    site, caller = context.platform.site, context.caller
    await site.db.read(lambda session: check_allowance(site, session, nbytes, caller))
    return {"nbytes": nbytes}


@router.post(UPLOAD_PATH, response_model=Upload)
async def upload(request: Request, context: RequestContext) -> Upload | Response:
    """The body is an uncompressed tar archive of plain files. Submit the answer within an hour."""
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise InvalidRequestError("An upload needs a Content-Length, and cannot be chunked.")
    site, nbytes = context.platform.site, int(request.headers["content-length"])
    try:
        return Upload(upload=await receive_upload(site, request.stream(), nbytes, context.caller))
    except ClientDisconnect:
        return Response(status_code=CLIENT_LEFT)
