"""Requests to the collector: spans, lease messages and farewells."""

from __future__ import annotations

import time
from collections.abc import Sequence

import httpx2
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from pydantic import ValidationError

from spendfuse import faults
from spendfuse.link.connection import connect, explain_refusal
from spendfuse.link.encoding import encode_request
from spendfuse.settings import Settings
from spendfuse.wire.leases import FAREWELL_PATH, LEASES_PATH, Farewell, Message, Reply

# Under the 10 s for which a call waits, so that a second attempt fits.
LEASE_SECONDS = 4.0
SPANS_SECONDS = 15.0
_PROTOBUF = "application/x-protobuf"
_BAD_REQUEST = (400, 413, 422)


class UndeliveredError(Exception):
    """The collector may or may not have it. Send it again later."""


class Courier:
    """One connection, for one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: httpx2.Client | None = None

    def send_spans(self, spans: Sequence[bytes], deadline: float) -> int:
        """Returns how many were rejected for good."""
        body = encode_request(self._settings.service, spans)
        response = self._post("/v1/traces", body, _PROTOBUF, min(SPANS_SECONDS, _left(deadline)))
        if response.headers.get("content-type") != _PROTOBUF:
            raise UndeliveredError  # something between us has answered, not the collector
        if response.status_code in _BAD_REQUEST:
            return len(spans)
        try:
            answer = ExportTraceServiceResponse.FromString(response.content)
        except DecodeError:
            raise UndeliveredError from None
        return answer.partial_success.rejected_spans

    def exchange(self, message: Message) -> Reply:
        try:
            return Reply.model_validate_json(self._post_json(LEASES_PATH, message, LEASE_SECONDS))
        except ValidationError:
            raise UndeliveredError from None

    def send_farewell(self, farewell: Farewell, deadline: float) -> None:
        self._post_json(FAREWELL_PATH, farewell, min(SPANS_SECONDS, _left(deadline)))

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
            self._client = None

    def _post_json(self, path: str, body: Message | Farewell, timeout_seconds: float) -> bytes:
        content = body.model_dump_json(exclude_defaults=True).encode()
        response = self._post(path, content, "application/json", timeout_seconds)
        if not response.is_success:
            self._warn(f"can't read this program's requests ({response.status_code}); upgrade it")
            raise UndeliveredError
        return response.content

    def _post(self, path: str, body: bytes, kind: str, timeout_seconds: float) -> httpx2.Response:
        if timeout_seconds <= 0:
            raise UndeliveredError
        self._client = self._client or connect(self._settings)
        try:
            response = self._client.post(
                path, content=body, headers={"content-type": kind}, timeout=timeout_seconds
            )
        except httpx2.RequestError:
            raise UndeliveredError from None
        if response.is_success or response.status_code in _BAD_REQUEST:
            return response
        if problem := explain_refusal(response):
            self._warn(problem)
        raise UndeliveredError

    def _warn(self, problem: str) -> None:
        faults.warn_once(problem, f"the collector at {self._settings.url} {problem}")


def _left(deadline: float) -> float:
    return deadline - time.monotonic()
