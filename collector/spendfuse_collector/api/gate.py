"""What every request passes before its route: a token, a size limit, text that can be stored."""

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from spendfuse_collector.api.auth import role_of
from spendfuse_collector.api.errors import error_response
from spendfuse_collector.ingest.limits import MAX_BODY_BYTES

MAX_OTHER_BODY_BYTES = 2 * 1024 * 1024
_SIGNED_PREFIX = "/v1/slack/"


class Gate:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]
        limit = MAX_BODY_BYTES if path == "/v1/traces" else MAX_OTHER_BODY_BYTES
        received = 0

        def check_size(size: int) -> None:
            if size > limit:
                raise HTTPException(413, f"the body is over the limit of {limit // 2**20} MiB")

        async def limited_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            check_size(received)
            return message

        try:
            # FastAPI reads and parses a body before it runs a route's own check of the token.
            if path.startswith("/v1/") and not path.startswith(_SIGNED_PREFIX):
                role_of(request)
            check_size(int(request.headers.get("content-length", 0)))
            if "\0" in path or b"%00" in scope["query_string"]:
                raise HTTPException(400, "the URL holds a NUL character")
        except HTTPException as refusal:
            response = error_response(request, refusal.status_code, refusal.detail, refusal.headers)
            await response(scope, receive, send)
        else:
            await self._app(scope, limited_receive, send)
