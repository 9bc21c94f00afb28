"""Slack's Block Kit, with every text escaped and cut to what Slack takes."""

from __future__ import annotations

import html
import re
from collections.abc import Sequence
from typing import Any

from spendfuse_collector.alerts.wording import one_line

Block = dict[str, Any]

MOST_BLOCKS = 50
_LONGEST_HEADER = 150
_LONGEST_SECTION = 3000
_LONGEST_FIELD = 2000
_LONGEST_BUTTON = 75
_LONGEST_CONFIRMATION = 300


def escape(text: str) -> str:
    return html.escape(text, quote=False)


def code(value: str) -> str:
    """A label's value inside markup: in a code span, its own * and _ format nothing."""
    return "`" + escape(one_line(value or "(none)").replace("`", "'")) + "`"


def link(url: str, label: str) -> str:
    return f"<{escape(url)}|{label}>"


def message(notification: str, blocks: Sequence[Block]) -> dict[str, Any]:
    """`notification` is plain text: what a phone's lock screen shows."""
    return {
        "text": _cut(escape(notification), _LONGEST_SECTION),
        "mrkdwn": False,
        "unfurl_links": False,
        "blocks": list(blocks),
    }


def header(text: str) -> Block:
    return {"type": "header", "text": _plain(text, _LONGEST_HEADER)}


def paragraph(text: str) -> Block:
    return {"type": "section", "text": _plain(text, _LONGEST_SECTION)}


def fields(markup_by_heading: dict[str, str]) -> Block:
    texts = (f"*{heading}*\n{markup}" for heading, markup in markup_by_heading.items())
    return {"type": "section", "fields": [_markup(text, _LONGEST_FIELD) for text in texts]}


def footnote(markup: str) -> Block:
    return {"type": "context", "elements": [_markup(markup, _LONGEST_SECTION)]}


def button(label: str, action_id: str, value: str, question: str | None = None) -> Block:
    """With a question, Slack asks it before the press counts."""
    block = {
        "type": "button",
        "text": _plain(label, _LONGEST_BUTTON),
        "action_id": action_id,
        "value": value,
    }
    if question is None:
        return block
    confirm = {
        "title": _plain(f"{label}?", _LONGEST_BUTTON),
        "text": _plain(question, _LONGEST_CONFIRMATION),
        "confirm": _plain(label.split()[0], _LONGEST_BUTTON),
        "deny": _plain("Cancel", _LONGEST_BUTTON),
    }
    return block | {"confirm": confirm}


def _plain(text: str, longest: int) -> Block:
    return {"type": "plain_text", "text": _cut(escape(text), longest), "emoji": False}


def _markup(markup: str, longest: int) -> Block:
    # Without `verbatim`, Slack turns a plain @channel into a mention.
    return {"type": "mrkdwn", "text": _cut(markup, longest), "verbatim": True}


def _cut(escaped: str, longest: int) -> str:
    # Slack doesn't say how it counts characters; UTF-16 units are the stricter way.
    units = escaped.encode("utf-16-le", errors="replace")
    if len(units) <= 2 * longest:
        return escaped
    start = units[: 2 * (longest - 1)].decode("utf-16-le", errors="ignore")
    return re.sub(r"&[a-z]*$", "", start) + "…"
