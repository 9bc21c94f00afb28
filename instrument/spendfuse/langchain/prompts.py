"""Sizes a request's input, in tokens, before it is sent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_json

from spendfuse.langchain.content import CACHE_MARKS, Content
from spendfuse.pricing.bounds import bound_tokens, estimate_tokens, utf8
from spendfuse.pricing.media import IMAGE, Allowance, extra_image_tokens

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

# What providers add unseen: around each message, to each request, and to explain tools.
_MESSAGE = Allowance(bound=8, estimate=3)
_REQUEST = Allowance(bound=256, estimate=3)
_TOOLS = Allowance(bound=1_000, estimate=20)

# Call arguments that are sent as part of the prompt.
_PROMPT_ARGUMENTS = frozenset(
    {
        "tools",
        "functions",
        "toolConfig",
        "response_format",
        "response_schema",
        "response_json_schema",
        "output_config",
        "output_format",
        "format",
        "text",
        "system",
        "system_instruction",
        "instructions",
        "documents",
    }
)


class PromptSize:
    """A prompt's tokens. `quick_bound` is free; the other two read all of its text."""

    __slots__ = (
        "arguments",
        "asks_caching",
        "content",
        "has_media",
        "messages",
        "parts",
        "quick_bound",
    )

    def __init__(self, content: Content, messages: Sequence[Any] = (), arguments: str = "") -> None:
        self.content = content
        self.messages = messages  # of a chat
        self.arguments = arguments  # tools and schemas
        self.parts = len(content.texts)
        self.has_media = bool(content.media)
        # Whether a block or a tool is marked for the provider's cache, which may cost extra.
        self.asks_caching = content.asks_caching
        # No token is shorter than a byte.
        tokens = _byte_count("".join(content.texts)) + self.parts * _MESSAGE.bound
        if arguments:
            tokens += _byte_count(arguments)
            self.asks_caching |= any(mark in arguments for mark in CACHE_MARKS)
        for allowance in content.allowances:
            tokens += allowance.bound
        self.quick_bound = tokens

    def extra_tokens(self, model: str) -> int:
        """What the bounds leave out on a model that counts more for an image than others do."""
        images = self.content.allowances.count(IMAGE)
        return images and images * extra_image_tokens(model)

    def tight_bound(self) -> int:
        return (
            sum(map(bound_tokens, (*self.content.texts, self.arguments)))
            + sum(allowance.bound for allowance in self.content.allowances)
            + self.parts * _MESSAGE.bound
        )

    def estimate(self) -> int:
        return (
            sum(map(estimate_tokens, (*self.content.texts, self.arguments)))
            + sum(allowance.estimate for allowance in self.content.allowances)
            + self.parts * _MESSAGE.estimate
        )


def measure(
    prompt: Sequence[BaseMessage] | str | Sequence[str], kwargs: Mapping[str, Any]
) -> PromptSize:
    """Size a chat's messages, a completion's prompt or the texts to embed."""
    if isinstance(prompt, str) or (prompt and not hasattr(prompt[0], "content")):
        content = Content()
        content.texts = [prompt] if isinstance(prompt, str) else list(map(str, prompt))
        return PromptSize(content)
    content = Content(prompt)
    content.allowances.append(_REQUEST)
    if _PROMPT_ARGUMENTS.isdisjoint(kwargs) or not (arguments := _argument_texts(kwargs)):
        return PromptSize(content, prompt)
    content.allowances.append(_TOOLS)
    return PromptSize(content, prompt, "".join(arguments))


def prompt_options(model: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """A call's arguments, with those that are set on the model itself."""
    fields = getattr(model, "__dict__", {})
    own, extra = fields.get("model_kwargs"), kwargs.get("extra_body") or fields.get("extra_body")
    if not own and not extra:
        return kwargs
    return {key: value for each in (own, kwargs, extra) if each for key, value in each.items()}


def measure_messages(messages: Sequence[BaseMessage]) -> PromptSize:
    """What these messages add to a prompt: the parts of a prompt sum to its `measure`."""
    return PromptSize(Content(messages), messages)


def _byte_count(text: str) -> int:
    return len(text) if text.isascii() else len(utf8(text))


def _argument_texts(kwargs: Mapping[str, Any]) -> list[str]:
    """The tools, schemas and instructions among a call's arguments, as JSON."""
    return [
        to_json(value, exclude_none=True, bytes_mode="base64", fallback=_describe).decode()
        for name, value in kwargs.items()
        if name in _PROMPT_ARGUMENTS and value
    ]


def _describe(value: object) -> object:
    if isinstance(value, type) and issubclass(value, BaseModel):
        return _schema(value)
    # A plain class or function becomes a schema made of its annotations and its docstring.
    return f"{getattr(value, '__annotations__', '')} {value.__doc__}"


@lru_cache(maxsize=256)
def _schema(model: type[BaseModel]) -> dict[str, Any]:
    return model.model_json_schema()


def reply_text_size(message: BaseMessage) -> int:
    """Characters of text, reasoning and tool arguments in a reply, or in one chunk of it."""
    fields = message.__dict__
    content = fields["content"]
    size = len(content) if isinstance(content, str) else sum(map(_block_size, content))
    if calls := fields.get("tool_call_chunks") or fields.get("tool_calls"):
        size += sum(len(str(call["args"] or "")) for call in calls)
    if extras := fields["additional_kwargs"]:
        size += len(extras.get("reasoning_content") or "")
    return size


def _block_size(block: Any) -> int:
    if isinstance(block, str):
        return len(block)
    if isinstance(block, list):
        return sum(map(_block_size, block))
    if isinstance(block, dict):
        for key in ("text", "thinking", "reasoning", "reasoning_content", "summary", "refusal"):
            if key in block:
                return _block_size(block[key])
    return 0
