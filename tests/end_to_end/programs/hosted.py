"""One model, made at import, behind each kind of host. Every call answers `ok` or its refusal."""

import os

from langchain_openai import ChatOpenAI

import spendfuse

model = ChatOpenAI(
    model="gpt-4o",
    base_url=f"{os.environ['PROVIDER_URL']}/v1",
    api_key="key",
    max_retries=0,
    max_tokens=1500,
    # A kept connection would be shared with forked children, whoever instruments them.
    default_headers={"connection": "close"},
)


def ask(tenant):
    try:
        model.invoke("Hello.", {"metadata": {"tenant": tenant}})
    except spendfuse.BudgetExceeded as stop:
        return stop.cause
    return "ok"


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [ask(environ["QUERY_STRING"]).encode()]


async def asgi(scope, receive, send):
    try:
        await model.ainvoke("Hello.", {"metadata": {"tenant": scope["query_string"].decode()}})
        outcome = "ok"
    except spendfuse.BudgetExceeded as stop:
        outcome = stop.cause
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": outcome.encode()})


if os.environ.get("WARM_UP"):
    ask("acme")  # so that the parent has threads, a spool and credit when it forks
