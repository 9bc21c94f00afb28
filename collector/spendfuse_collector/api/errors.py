"""Turns errors into answers: `{"detail": ...}`, or a `google.rpc.Status` for OTLP."""

import json
import logging
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2, status_pb2
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from spendfuse_collector.ingest.otlp import JSON, PROTOBUF
from spendfuse_collector.store.database import Unavailable

logger = logging.getLogger(__name__)

# Stock exporters give up after about 7 s, and at once when told to wait longer than they have.
RETRY_SOON = {"Retry-After": "2"}

_RPC_CODES = {
    401: code_pb2.UNAUTHENTICATED,
    403: code_pb2.PERMISSION_DENIED,
    405: code_pb2.UNIMPLEMENTED,
    413: code_pb2.RESOURCE_EXHAUSTED,
    503: code_pb2.UNAVAILABLE,
}


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def otlp_response(
    request: Request, message: Message, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """An answer in the encoding of the request."""
    if media_type(request) == JSON:
        return Response(json_format.MessageToJson(message, indent=None), status, headers, JSON)
    return Response(message.SerializeToString(), status, headers, PROTOBUF)


def error_response(
    request: Request, status: int, detail: object, headers: Mapping[str, str] | None = None
) -> Response:
    if request.scope["path"] == "/v1/traces":
        code = _RPC_CODES.get(status, code_pb2.INVALID_ARGUMENT)
        message = status_pb2.Status(code=code, message=str(detail))
        return otlp_response(request, message, status, headers)
    # Escaped to ASCII: a message may quote input that is not valid Unicode.
    return Response(json.dumps({"detail": detail}), status, headers, JSON)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> Response:
        return error_response(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        # Without the input that FastAPI would echo: it can be huge, secret, or not JSON.
        mistakes = [{key: e[key] for key in ("loc", "msg", "type")} for e in error.errors()[:20]]
        return error_response(request, 422, mistakes)

    @app.exception_handler(Unavailable)
    async def unavailable(request: Request, error: Unavailable) -> Response:
        logger.warning("%s", error)
        return error_response(request, 503, "the database is unavailable; try again", RETRY_SOON)

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, error: ClientDisconnect) -> Response:
        return error_response(request, 400, "the body ended early")
