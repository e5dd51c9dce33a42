"""The OpenAPI document: what FastAPI reads off the routes, and what the guards add to them."""

from typing import Any

from fastapi import FastAPI

from paddock.api.guards.access import OPEN_PATHS

DESCRIPTION = """\
Bodies are JSON, plain or compressed by gzip or zstd. Every failure has the shape `ErrorBody`, and \
every response has an `X-Request-Id`. A server with no key file needs no key."""

_KEY = {
    "type": "http",
    "scheme": "bearer",
    "description": "The key in the server's --api-key-file, or one from `POST /keys`",
}


class DescribedApp(FastAPI):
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
