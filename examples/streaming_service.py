"""A FastAPI service that streams replies, bills each to its tenant, and answers 429 before the
stream starts once that tenant's budget is spent.

    spendfuse run --rules examples/streaming_service.yaml -- python examples/streaming_service.py
    curl -i 127.0.0.1:8000/chat -H 'x-api-key: acme-key' --json '{"question": "Hello"}'

The fourth request of a day gets the 429.
"""

import json
import math
import time
from typing import Annotated

import uvicorn
import wordy_provider
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, StreamingResponse
from langchain_core.language_models import BaseChatModel

import spendfuse

TENANTS = {"acme-key": "acme", "globex-key": "globex"}


async def authenticate(x_api_key: Annotated[str, Header()]) -> str:
    """Stands for your own sign-in. A caller that could name its tenant could pick its budget."""
    if x_api_key not in TENANTS:
        raise HTTPException(401, "unknown API key")
    return TENANTS[x_api_key]


async def refuse(_: Request, stop: spendfuse.BudgetExceeded) -> JSONResponse:
    headers = {}
    if stop.retry_at is not None:
        headers["Retry-After"] = str(max(1, math.ceil(stop.retry_at.timestamp() - time.time())))
    # The cause alone: the message has figures, which may be the whole company's.
    return JSONResponse({"error": stop.cause}, 503 if stop.cause == "offline" else 429, headers)


def create_app(llm: BaseChatModel) -> FastAPI:
    app = FastAPI(exception_handlers={spendfuse.BudgetExceeded: refuse})

    @app.post("/chat")
    async def chat(
        question: Annotated[str, Body(embed=True)], tenant: Annotated[str, Depends(authenticate)]
    ) -> StreamingResponse:
        with spendfuse.labels(tenant=tenant):
            await spendfuse.aensure()

        # This runs after `chat` has returned, outside the block above, so it needs its own label.
        async def events():
            try:
                async for chunk in llm.astream(question, {"metadata": {"tenant": tenant}}):
                    if chunk.text:
                        yield f"data: {json.dumps(chunk.text)}\n\n"
            except spendfuse.BudgetExceeded as stop:  # aensure() holds no money, and 200 is sent
                yield f"event: stopped\ndata: {json.dumps(stop.cause)}\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return app


if __name__ == "__main__":
    uvicorn.run(create_app(wordy_provider.chat_model()))
