"""Takes a message apart into the text that is billed and allowances for what isn't text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from spendfuse.pricing.media import Allowance, MediaKind, media_allowance, sealed_allowance

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

# The id and framing that a provider puts around a tool call and around its result.
_TOOL_CALL = Allowance(bound=64, estimate=8)

_MEDIA_TYPES: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "image_generation_call": "image",
    "computer_screenshot": "image",
    "audio": "audio",
    "input_audio": "audio",
    "video": "video",
    "video_url": "video",
    "file": "file",
    "input_file": "file",
    "document": "file",
    "media": "file",
    "inline_data": "file",
    "file_data": "file",
}
_MEDIA_BY_MIME: dict[str, MediaKind] = {
    "image": "image",
    "audio": "audio",
    "video": "video",
    "text": "text",
}
_DATA_KEYS = ("base64", "data", "bytes", "file_data", "url", "image_url")
_TOOL_CALL_TYPES = frozenset({"tool_use", "tool_call", "tool_call_chunk", "function_call"})
_SEALED_KEYS = frozenset({"signature", "encrypted_content", "encrypted_index"})
_UNBILLED_KEYS = frozenset({"type", "id", "index", "cache_control"})
_FINGERPRINT_SAMPLES = 256

CACHE_MARKS = frozenset({"cache_control", "cachePoint", "prompt_cache_breakpoint"})

# An answer is a tool's result, which is only valid straight after the reply that called the tool.
Role = Literal["system", "question", "reply", "answer"]

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "SystemMessageChunk": "system",
    "human": "question",
    "user": "question",
    "HumanMessageChunk": "question",
    "tool": "answer",
    "function": "answer",
    "ToolMessageChunk": "answer",
    "FunctionMessageChunk": "answer",
}


def role_of(message: BaseMessage) -> Role:
    fields = message.__dict__
    role = _ROLES.get(fields.get("role") or fields["type"], "reply")
    if role == "question" and isinstance(blocks := fields["content"], list):
        # Anthropic's own format carries tool results in the user's turn.
        for block in blocks:
            if isinstance(block, dict) and block.get("type") == "tool_result":
                return "answer"
    return role


class Content:
    """What a prompt holds: one text for each message, and allowances for what isn't text."""

    asks_caching = False

    def __init__(self, messages: Sequence[Any] = ()) -> None:
        self.allowances: list[Allowance] = []
        # Each piece of media: its message's position, its allowance, and what tells it from others.
        self.media: list[tuple[int, Allowance, str]] = []
        self.texts: list[str] = []
        add_text = self.texts.append
        for message in messages:
            # Asking a pydantic model for a field that it lacks costs ten times this look-up.
            fields = message.__dict__
            content = fields["content"]
            if (
                content.__class__ is not str
                or fields["name"]
                or (
                    "tool_calls" in fields
                    and (
                        fields["tool_calls"]
                        or fields["invalid_tool_calls"]
                        or fields["additional_kwargs"]
                    )
                )
            ):
                content = self._read(fields)
            add_text(content)

    def _read(self, fields: Mapping[str, Any]) -> str:
        self._parts: list[str] = []
        self._add_blocks(fields["content"], has_tool_calls=bool(fields.get("tool_calls")))
        self._add_value(fields["name"])
        if "tool_calls" in fields:
            self._add_reply_fields(fields)
        return "".join(self._parts)

    def _add_reply_fields(self, fields: Mapping[str, Any]) -> None:
        for call in fields["tool_calls"] + fields["invalid_tool_calls"]:
            self._parts.append(f"{call['name']}{call['args']}")
            self.allowances.append(_TOOL_CALL)
        extras = fields["additional_kwargs"]
        if "function_call" in extras and not fields["tool_calls"]:  # Google's client sets both
            self._add_value(extras["function_call"])
        if "reasoning_content" in extras:
            self._add_value(extras["reasoning_content"])

    def _add_blocks(self, content: Any, *, has_tool_calls: bool) -> None:
        if not isinstance(content, list):
            self._add_value(content)
            return
        for block in content:
            # Some clients keep a tool call twice: as a block, and in `tool_calls`.
            if has_tool_calls and isinstance(block, dict) and block.get("type") in _TOOL_CALL_TYPES:
                self.asks_caching |= not CACHE_MARKS.isdisjoint(block)
            else:
                self._add_value(block)

    def _add_value(self, value: Any) -> None:
        if isinstance(value, str):
            self._parts.append(value)
        elif isinstance(value, dict):
            self._add_block(value)
        elif isinstance(value, list | tuple):
            for item in value:
                self._add_value(item)
        elif isinstance(value, bytes):
            self._add_media("file", {"bytes": value})
        elif value is not None:
            self._parts.append(str(value))

    def _add_block(self, block: dict[str, Any]) -> None:
        self.asks_caching |= not CACHE_MARKS.isdisjoint(block)
        # Bedrock's and Google's own blocks have no type: their one key names it.
        block_type = str(block.get("type") or next(iter(block), ""))
        if block_type in _MEDIA_TYPES and not _holds_plain_text(block):
            self._add_media(_MEDIA_TYPES[block_type], _flattened(block))
            return
        if block_type == "redacted_thinking":
            self.allowances.append(sealed_allowance(len(block.get("data", ""))))
            return
        for key, value in block.items():
            if key in _SEALED_KEYS and isinstance(value, str):
                self.allowances.append(sealed_allowance(len(value)))
            elif key in ("input", "args", "json"):  # the user's own data, whose keys are text too
                self._parts.append(str(value))
            elif key not in _UNBILLED_KEYS:
                self._add_value(value)

    def _add_media(self, kind: MediaKind, fields: dict[str, Any]) -> None:
        allowance = _allowance(kind, fields)
        self.allowances.append(allowance)
        self.asks_caching |= not CACHE_MARKS.isdisjoint(fields)
        samples = [
            (len(value), value[:: len(value) // _FINGERPRINT_SAMPLES + 1])
            for value in fields.values()
            if isinstance(value, str | bytes)
        ]
        self.media.append((len(self.texts), allowance, str(samples)))


def _holds_plain_text(block: dict[str, Any]) -> bool:
    source = block.get("source")
    if isinstance(source, dict):
        return source.get("type") in ("text", "content")
    return block.get("source_type") == "text"


def _allowance(kind: MediaKind, fields: dict[str, Any]) -> Allowance:
    mime = str(fields.get("mime_type") or fields.get("media_type") or "")
    data: str | bytes | None = None
    for key in _DATA_KEYS:
        value = fields.get(key)
        if isinstance(value, str) and value.startswith("data:"):
            mime, data = value[5:40], value.partition(",")[2]
        elif isinstance(value, bytes) or (isinstance(value, str) and not key.endswith("url")):
            data = value
    return media_allowance(_MEDIA_BY_MIME.get(mime.partition("/")[0], kind), data)


def _flattened(block: dict[str, Any]) -> dict[str, Any]:
    """Each provider nests the same few fields of a media block in its own way."""
    fields: dict[str, Any] = {}
    for key, value in block.items():
        fields[key] = value
        if isinstance(value, dict):
            fields.update(_flattened(value))
    return fields
