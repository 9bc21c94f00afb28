"""Hook E: a refusal is never retried, or slept on."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from spendfuse.errors import Refusal


def hook_with_retry(module: ModuleType) -> None:
    from tenacity import retry_if_exception_type, retry_if_not_exception_type

    original = vars(module.RunnableRetry)["_kwargs_retrying"].fget
    never_refusals = retry_if_not_exception_type(Refusal)

    def kwargs_retrying(runnable: Any) -> dict[str, Any]:
        kwargs: dict[str, Any] = original(runnable)
        kwargs["retry"] = never_refusals & kwargs.get("retry", retry_if_exception_type())
        return kwargs

    module.RunnableRetry._kwargs_retrying = property(kwargs_retrying)


def hook_model_errors(exceptions: ModuleType) -> None:
    """LangChain's retry middlewares ask a `ModelError` whether it is worth retrying.

    It becomes a base only now, since programs that never import LangChain import our errors too.
    """
    if model_error := getattr(exceptions, "ModelError", None):
        Refusal.__bases__ = (*Refusal.__bases__, model_error)
