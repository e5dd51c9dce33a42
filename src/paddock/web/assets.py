"""Styles, scripts and the icon. They are few and small, so they are served from memory."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from fastapi import Response

from paddock.web.rendering import SAFETY_HEADERS

_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class Assets:
    def __init__(self, folder: Path) -> None:
        paths = (path for path in folder.iterdir() if path.suffix in _TYPES)
        self._files = {path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in paths}

    def response(self, name: str, request_headers: Mapping[str, str]) -> Response | None:
        if name not in self._files:
            return None
        content, media_type = self._files[name]
        tag = f'"{hashlib.sha256(content).hexdigest()[:20]}"'
        headers = SAFETY_HEADERS | {"etag": tag, "cache-control": "no-cache"}
        if tag in request_headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=media_type)
