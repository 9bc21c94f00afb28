"""What a press of a Slack button does, by whichever door it came."""

from __future__ import annotations

import json
import logging
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, Field, Json
from sqlalchemy import Connection

from spendfuse.rules.model import RuleSet
from spendfuse_collector.alerts import buttons, slack_blocks, wording
from spendfuse_collector.alerts.context import Alert, load_alerts
from spendfuse_collector.alerts.events import AccountEvent
from spendfuse_collector.alerts.posting import Sender
from spendfuse_collector.alerts.silences import silence
from spendfuse_collector.alerts.slack_blocks import Block, code, escape
from spendfuse_collector.budgets.limits import raise_limit
from spendfuse_collector.control.kills import kill, list_kills, resume
from spendfuse_collector.store.alerts import KEEP_SECONDS, fingerprint, set_marks
from spendfuse_collector.store.dialect import now_epoch_seconds

logger = logging.getLogger(__name__)

_Id = Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")]


class _User(BaseModel):
    id: _Id
    username: str = ""


class _Button(BaseModel):
    action_id: str
    value: Json[tuple[str, _Id]]  # the receiver; an alert's id, or for Resume a kill's


class _Message(BaseModel):
    text: str = "Spendfuse"
    blocks: list[dict[str, Any]] = []


class Press(BaseModel):
    """The parts of Slack's `block_actions` payload that matter here."""

    user: _User
    actions: tuple[_Button]
    message: _Message = _Message()
    response_url: str | None = None


class _Done(NamedTuple):
    markup: str  # follows the user's name
    next_button: Block | None = None


class _Declined(Exception):
    """Its text tells the user why nothing changed."""


def carry_out(
    conn: Connection, rules: RuleSet, press: Press, trusted_receivers: Collection[str]
) -> dict[str, Any]:
    """Do what was asked, if it may be done, and return the reply for Slack.

    `trusted_receivers` are those whose secret or socket vouches for the press.
    """
    receiver = press.actions[0].value[0]
    slack = rules.receivers[receiver].slack if receiver in trusted_receivers else None
    now = datetime.fromtimestamp(now_epoch_seconds(conn), UTC)
    try:
        if slack is None or press.user.id not in slack.users:
            logger.warning("Slack user %s pressed a button, and is not listed", press.user.id)
            raise _Declined(
                f"Your member ID, {press.user.id}, is not among this receiver's users in the rules."
            )
        with conn.begin_nested():
            done = _act(conn, rules, press, now)
    except (_Declined, ValueError) as reason:
        text = escape(f"Nothing was changed. {wording.one_line(str(reason), 500)}")
        return {"response_type": "ephemeral", "replace_original": False, "text": text}
    note = f"<@{press.user.id}> {done.markup} at {wording.Clock(rules, None, now).time(now)}"
    blocks = _with_note(press, slack_blocks.footnote(note), done.next_button)
    return {"replace_original": True, "text": press.message.text, "blocks": blocks}


async def answer(press: Press, reply: dict[str, Any]) -> None:
    if press.response_url:
        async with Sender() as sender:
            failure = await sender.post(press.response_url, json.dumps(reply).encode())
        if failure:
            logger.warning("Slack did not take the reply to a button: %s", failure.error)


def _act(conn: Connection, rules: RuleSet, press: Press, now: datetime) -> _Done:
    action, (receiver, target_id) = press.actions[0].action_id, press.actions[0].value
    name = wording.one_line(press.user.username)
    origin = f"slack ({name}, {press.user.id})" if name else f"slack ({press.user.id})"
    if action == buttons.RESUME:
        if (lifted := resume(conn, rules, target_id, reason="", origin=origin)) is None:
            raise _Declined("That kill has already ended.")
        return _Done(f"resumed {code(wording.match_name(lifted.match))}")

    alerts = load_alerts(conn, [target_id])
    if not alerts:
        raise _Declined("This alert is no longer kept.")
    # Each button works once, which stops a double click and a replayed request alike.
    once = fingerprint("press", receiver, target_id, action)
    if not set_marks(conn, {once: now.timestamp() + KEEP_SECONDS}):
        raise _Declined("That button has already been pressed.")
    [alert] = alerts
    event = alert.event
    if action == buttons.KILL:
        return _kill(conn, rules, alert, receiver, origin)
    if action == buttons.RAISE and isinstance(event, AccountEvent):
        return _raise(conn, rules, event, origin, now)
    if action in (buttons.SILENCE, buttons.SILENCE_RULE) and event.rule:
        key = event.key if action == buttons.SILENCE and isinstance(event, AccountEvent) else ()
        seconds = buttons.SILENCE_HOURS * 3600
        made = silence(conn, receiver, event.rule, key, seconds, origin=origin)
        return _Done(f"silenced {code(made.subject)} for {buttons.SILENCE_HOURS} h")
    raise _Declined("This button is not one that this collector knows.")


def _kill(conn: Connection, rules: RuleSet, alert: Alert, receiver: str, origin: str) -> _Done:
    match = buttons.kill_match(alert.event, rules)
    if match is None:
        raise _Declined("The alert's rule is gone, so it is not clear which calls to kill.")
    if any(kill.match == match and not kill.expires_at for kill in list_kills(conn, rules)):
        raise _Declined("Those calls are already killed.")
    reason = f'after the alert "{wording.tell(alert.event, rules, alert.at).title}"'
    started = kill(conn, rules, match, reason=reason, origin=origin)
    undo = buttons.resume_button(receiver, started.id, match)
    return _Done(f"killed {code(wording.match_name(match))}", undo)


def _raise(
    conn: Connection, rules: RuleSet, event: AccountEvent, origin: str, now: datetime
) -> _Done:
    if event.resets_at is None or event.resets_at <= now:
        raise _Declined("That window has ended, and the budget has reset.")
    limit = buttons.raised_limit(event)
    amounts = {event.measure: limit}
    raise_limit(conn, rules, event.rule, dict(event.key), amounts, reason="", origin=origin)
    account = code(wording.account_name(event))
    return _Done(f"raised {account} to {wording.amount(event.measure, limit)}")


def _with_note(press: Press, note: Block, next_button: Block | None) -> list[Block]:
    """The message, with the note beneath the buttons and without the one that was pressed."""
    pressed = press.actions[0]
    identity = pressed.action_id, json.dumps(pressed.value)
    blocks: list[Block] = []
    for block in press.message.blocks:
        elements = block.get("elements", []) if block.get("type") == "actions" else []
        others = [e for e in elements if (e.get("action_id"), e.get("value")) != identity]
        if len(others) == len(elements):
            blocks.append(block)
            continue
        if others := [next_button, *others] if next_button else others:
            blocks.append({**block, "elements": others})
        blocks.append(note)
    if note not in blocks:
        blocks.append(note)
    return blocks[: slack_blocks.MOST_BLOCKS]
