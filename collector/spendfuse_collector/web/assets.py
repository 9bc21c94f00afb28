"""The dashboard's styles and scripts, served from memory."""

import gzip
import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, HTTPException, Request, Response

router = APIRouter()

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


@dataclass(frozen=True)
class _Asset:
    content: bytes
    gzipped: bytes
    version: str


@cache
def _sources() -> dict[str, Traversable]:
    own = {file.name: file for file in (files("spendfuse_collector.web") / "static").iterdir()}
    return own | {"chartjs.js": files("chartkick") / "django/static/chartkick/Chart.bundle.js"}


@cache
def _load(name: str) -> _Asset:
    content = _sources()[name].read_bytes()
    return _Asset(content, gzip.compress(content, 4), hashlib.sha256(content).hexdigest()[:12])


def asset_url(name: str) -> str:
    """An address that changes with the content, so that a browser may keep it for good."""
    return f"/static/{name}?v={_load(name).version}"


@router.get("/static/{name}")
def static(request: Request, name: str, v: str = "") -> Response:
    if name not in _sources():
        raise HTTPException(404)
    asset = _load(name)
    headers = {
        # In a rolling deploy, a page of one version may ask a replica of another.
        "Cache-Control": "max-age=31536000, immutable" if v == asset.version else "no-cache",
        "Vary": "Accept-Encoding",
        "X-Content-Type-Options": "nosniff",
    }
    media_type = _MEDIA_TYPES.get(name.rpartition(".")[2])
    if "gzip" in request.headers.get("accept-encoding", ""):
        return Response(asset.gzipped, 200, headers | {"Content-Encoding": "gzip"}, media_type)
    return Response(asset.content, 200, headers, media_type)
