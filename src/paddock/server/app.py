"""Puts every feature's routes behind the guards. A new router is added here."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from paddock.access.guard import AccessGuard
from paddock.access.keys import key_routes
from paddock.access.sessions import PageGate, Sessions, session_routes
from paddock.access.usage import usage_routes
from paddock.admin.metrics import Metrics
from paddock.admin.routes import admin_routes
from paddock.aliases.routes import alias_routes
from paddock.arena.pages import arena_pages
from paddock.arena.routes import arena_routes
from paddock.character.routes import character_routes
from paddock.decisions.routes import Decider, decision_routes
from paddock.decisions.typesafe import typesafe_routes
from paddock.errors import RouteNotFoundError
from paddock.evaluation.routes import evaluation_routes, moderation_routes
from paddock.http.guards import BoundedBody, Reporting
from paddock.http.pages import HOME
from paddock.http.responses import ERROR_RESPONSES, on_invalid_body, on_routing_error
from paddock.http.routing import OPEN_PATHS
from paddock.http.server import HttpLimits
from paddock.protocols.anthropic.routes import anthropic_routes
from paddock.protocols.openai.routes import openai_routes
from paddock.protocols.responses.routes import response_routes
from paddock.protocols.tokens import token_routes
from paddock.retrieval.routes import retrieval_routes
from paddock.server.platform import Platform
from paddock.submissions.pages import submission_pages
from paddock.submissions.routes import submission_routes
from paddock.submissions.uploads import upload_routes
from paddock.turns.routes import turn_routes

DESCRIPTION = """\
Bodies are JSON, plain or compressed by gzip or zstd. Every failure has the shape `ErrorBody`, and \
every response has an `X-Request-Id`. A server with no key file needs no key."""

_KEY = {
    "type": "http",
    "scheme": "bearer",
    "description": "The key in the server's --api-key-file, or one from `POST /keys`",
}


def create_app(platform: Platform, api_key: str | None, limits: HttpLimits) -> FastAPI:
    db, fleet, records, settings = platform.db, platform.fleet, platform.records, platform.settings
    metrics, decider = Metrics(fleet), Decider(fleet, settings.max_decisions)
    sessions = Sessions(db, platform.keys, api_key) if api_key else None
    books = platform.usage, platform.canaries, platform.turns
    app = _DescribedApp(
        title="Paddock",
        description=DESCRIPTION,
        version="1",
        docs_url=None,  # these pages load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        responses=ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
        middleware=[  # outermost first
            *_cors(settings.cors_origin),
            Middleware(Reporting, [metrics.record, *(each.record for each in books)]),
            Middleware(PageGate, sessions),
            Middleware(AccessGuard, api_key, platform.keys, settings.cors_origin),
            Middleware(BoundedBody, limits.max_body_bytes, limits.max_held_body_bytes),
        ],
        exception_handlers={
            RequestValidationError: on_invalid_body,
            HTTPException: on_routing_error,
        },
    )
    for router in (
        admin_routes(fleet, platform.runtime, metrics.registry, settings),
        openai_routes(fleet),
        response_routes(fleet, platform.responses),
        anthropic_routes(fleet),
        token_routes(fleet),
        retrieval_routes(fleet),
        decision_routes(decider),
        typesafe_routes(decider),
        submission_routes(platform.submissions, platform.lifecycle, records, fleet),
        submission_pages(
            platform.submissions, records, fleet, platform.feedback.summary, platform.aliases.about
        ),
        alias_routes(platform.aliases, records),
        character_routes(fleet),
        upload_routes(db, platform.home, platform.store_keeper),
        key_routes(platform.keys, needs_key=api_key is not None),
        usage_routes(platform.usage),
        session_routes(sessions),
        arena_routes(db, platform.battles, platform.feedback, platform.leaderboards),
        arena_pages(platform.leaderboards),
        evaluation_routes(platform.background, records, fleet),
        moderation_routes(platform.judges),
        turn_routes(fleet, platform.turns, platform.eraser),
    ):
        app.include_router(router)

    @app.get(HOME + "/{path:path}", include_in_schema=False)
    async def no_such_page() -> Response:
        raise RouteNotFoundError("There is no page at this address.")

    return app


def _cors(origins: Sequence[str]) -> list[Middleware]:
    """Cookies are not allowed, so another origin never speaks for a signed-in browser."""
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["x-request-id", "request-id", "retry-after", "x-reply-id"],
    )
    return [cors] if origins else []


class _DescribedApp(FastAPI):
    """Its OpenAPI document also has what the guards add to the routes."""

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        if "security" not in document:  # FastAPI keeps the document, so this is done once
            _complete(document)
        return document


def _complete(document: dict[str, Any]) -> None:
    document["components"]["securitySchemes"] = {"key": _KEY}
    document["security"] = [{"key": []}]
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if path in OPEN_PATHS:
                operation["security"] = []
            # A route's docstring begins with its summary.
            summary, _, rest = operation.pop("description", "").partition("\n\n")
            operation["summary"] = summary.removesuffix(".")
            if rest:
                operation["description"] = rest.replace("\n", " ")
