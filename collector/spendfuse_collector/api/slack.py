"""The route that Slack calls, with a signature in place of a token, when a button is pressed."""

import json
import logging
from urllib.parse import parse_qs

from fastapi import APIRouter, BackgroundTasks, HTTPException, Request, Response
from slack_sdk.signature import SignatureVerifier

from spendfuse.rules.alerting import Secret, UnsetVariableError
from spendfuse_collector.api.auth import CollectorDep
from spendfuse_collector.api.slack_presses import Press, answer, carry_out

logger = logging.getLogger(__name__)
router = APIRouter()


@router.post("/v1/slack/actions")
async def press_button(
    request: Request, collector: CollectorDep, afterwards: BackgroundTasks
) -> Response:
    """The Request URL of a Slack app's Interactivity. Signed with a receiver's `signing_secret`."""
    body = await request.body()
    signers = [
        name
        for name, receiver in collector.rules.receivers.items()
        if receiver.slack and _is_signed(request, body, receiver.slack.signing_secret)
    ]
    if not signers:
        raise HTTPException(401, "the request is not signed by Slack, or is over 5 minutes old")
    try:
        press = Press.model_validate(json.loads(parse_qs(body.decode())["payload"][0]))
    except (KeyError, ValueError, RecursionError):
        raise HTTPException(400, "this is not the press of one of Spendfuse's buttons") from None
    reply = await collector.db.write(carry_out, collector.rules, press, signers)
    # Slack waits only 3 s for this answer.
    afterwards.add_task(answer, press, reply)
    return Response()


def _is_signed(request: Request, body: bytes, secret: Secret | None) -> bool:
    if secret is None:
        return False
    try:
        return SignatureVerifier(secret.reveal()).is_valid_request(body, request.headers)
    except UnsetVariableError as unset:
        logger.error("a press of a Slack button can't be checked: %s", unset)
        return False
    except (ValueError, OverflowError):  # a blank secret; a timestamp of hundreds of digits
        return False
