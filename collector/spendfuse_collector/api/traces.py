"""OTLP over HTTP."""

import logging
from collections import Counter
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spendfuse_collector.api.auth import App, CollectorDep
from spendfuse_collector.api.errors import RETRY_SOON, media_type, otlp_response
from spendfuse_collector.ingest.intake import Intake, Overloaded
from spendfuse_collector.ingest.otlp import JSON, PROTOBUF, BadBody, TooLarge

logger = logging.getLogger(__name__)
router = APIRouter(tags=["programs"])

_BODY = {
    "description": "An OTLP ExportTraceServiceRequest, gzipped or not.",
    "content": {
        PROTOBUF: {"schema": {"type": "string", "format": "binary"}},
        JSON: {
            "schema": {
                "type": "object",
                "properties": {"resourceSpans": {"type": "array", "items": {"type": "object"}}},
            }
        },
    },
}
_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "Committed. `partial_success` tells of spans that were rejected."},
    400: {"description": "Not an export request."},
    413: {"description": "Too large."},
    415: {"description": "Neither protobuf nor JSON, or not gzip."},
    503: {"description": "Busy, or without its database. Send it again."},
}


@router.post("/v1/traces", openapi_extra={"requestBody": _BODY}, responses=_RESPONSES)
async def export_spans(request: Request, collector: CollectorDep, _: App) -> Response:
    """Count the model calls among the spans. A span that is sent again counts once."""
    kind = media_type(request)
    coding = request.headers.get("content-encoding", "").strip().lower()
    if kind not in (PROTOBUF, JSON):
        raise HTTPException(415, f"Content-Type must be {PROTOBUF} or {JSON}")
    if coding not in ("gzip", "identity", ""):
        raise HTTPException(415, "Content-Encoding must be gzip, or none")
    try:
        rejected = await collector.part(Intake).take(request.stream(), kind, coding == "gzip")
    except BadBody as error:
        raise HTTPException(400, str(error)) from None
    except TooLarge as error:
        raise HTTPException(413, str(error)) from None
    except Overloaded as error:
        raise HTTPException(503, str(error), RETRY_SOON) from None
    return otlp_response(request, _answer(rejected))


def _answer(rejected: Counter[str]) -> ExportTraceServiceResponse:
    answer = ExportTraceServiceResponse()
    if rejected:
        message = "; ".join(f"{count} rejected: {reason}" for reason, count in rejected.items())
        answer.partial_success.rejected_spans = rejected.total()
        answer.partial_success.error_message = message
        logger.warning("spans: %s", message, extra={"rejected_spans": rejected.total()})
    return answer
