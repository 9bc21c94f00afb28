"""Hooks the HTTP clients that providers' SDKs use, as each is imported.

A hook does nothing unless an exchange is active, and then only for model requests.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from spendfuse import faults
from spendfuse.providers import via_aiohttp, via_botocore, via_httpx

# Below `send`, every request of a redirect or a sign-in shows. And OpenAI's SDK reads replies
# differently once it finds `send` wrapped.
_HTTPX: dict[str, Callable[..., Any]] = {
    "Client._send_single_request": via_httpx.send,
    "AsyncClient._send_single_request": via_httpx.asend,
    "Response.iter_bytes": via_httpx.iter_bytes,
    "Response.aiter_bytes": via_httpx.aiter_bytes,
}
_HTTPCORE: dict[str, Callable[..., Any]] = {
    "HTTP11Connection.handle_request": via_httpx.handle_request,
    "AsyncHTTP11Connection.handle_async_request": via_httpx.handle_request,
}

# By module: the attribute, and what wraps it.
HOOKS: dict[str, dict[str, Callable[..., Any]]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "httpcore": _HTTPCORE,
    "httpcore2": _HTTPCORE,
    "aiohttp": {"ClientSession._request": via_aiohttp.request},
    "botocore.endpoint": {"Endpoint._do_get_response": via_botocore.get_response},
    "botocore.awsrequest": {
        "AWSHTTPConnection.getresponse": via_botocore.getresponse,
        "AWSHTTPSConnection.getresponse": via_botocore.getresponse,
    },
    "botocore.response": {"StreamingBody.read": via_botocore.read},
    "botocore.eventstream": {"EventStream.__iter__": via_botocore.iter_events},
}


@functools.cache
def install() -> None:
    for name, hooks in HOOKS.items():
        wrapt.register_post_import_hook(functools.partial(_wrap, hooks), name)


def _wrap(hooks: dict[str, Callable[..., Any]], module: ModuleType) -> None:
    for attribute, wrapper in hooks.items():
        try:
            wrapt.wrap_function_wrapper(module, attribute, wrapper)
        except AttributeError:
            name = f"{module.__name__}.{attribute}"
            faults.warn_once(
                name,
                f"{name} is missing from this version: through that client, an SDK's retries may "
                "go uncounted, streams may stay open, and costs rest on LangChain's own figures",
            )
