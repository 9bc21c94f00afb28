import asyncio
import json
import time
from decimal import Decimal

import httpx2
import pytest

import spendfuse
from tests.support.collector import wait_until
from tests.support.programs import ROOT
from tests.support.provider import Reply, prose

RULES = (ROOT / "examples" / "streaming_service.yaml").read_text()


@pytest.fixture
def collector(start_collector, guarded):
    collector = start_collector(RULES)
    guarded(env=collector.env)
    return collector


@pytest.fixture
def serve(example, collector):
    def start(llm):
        transport = httpx2.ASGITransport(example("streaming_service").create_app(llm))

        async def ask(tenant):
            async with httpx2.AsyncClient(transport=transport, base_url="http://app") as client:
                headers = {"x-api-key": f"{tenant}-key"}
                return await client.post("/chat", json={"question": tenant}, headers=headers)

        return ask

    return start


def streamed_text(response):
    return "".join(json.loads(line[6:]) for line in response.text.splitlines() if line)


async def test_streams_that_overlap_are_each_billed_to_their_own_tenant(serve, provider, collector):
    provider.always(lambda request: Reply(tokens=50 if "acme" in str(request.body) else 80))
    ask = serve(provider.chat())

    responses = await asyncio.gather(*map(ask, ["acme", "globex"] * 3))

    assert list(map(streamed_text, responses)) == [prose(50), prose(80)] * 3
    assert spendfuse.flush(60)
    rows = collector.spend(by="tenant")
    assert {row["tenant"]: row["output_tokens"] for row in rows} == {"acme": 150, "globex": 240}
    assert sum(Decimal(row["usd"]) for row in rows) == provider.bill_usd


async def test_a_spent_tenant_gets_429_before_any_stream_and_others_go_on(serve, provider):
    provider.always(Reply(tokens=300))
    ask = serve(provider.chat())

    *served, refused = [await ask("acme") for _ in range(4)]

    assert list(map(streamed_text, served)) == [prose(300)] * 3
    assert (refused.status_code, refused.json()) == (429, {"error": "exhausted"})
    assert int(refused.headers["retry-after"]) == pytest.approx(-time.time() % 86_400, abs=60)
    assert len(provider.requests) == 3
    assert provider.bill_usd <= Decimal("0.01")
    assert streamed_text(await ask("globex")) == prose(300)


async def test_a_reply_that_runs_out_of_money_says_so_in_the_stream(serve, provider):
    provider.always(Reply(endless=True))

    response = await serve(provider.chat())("acme")

    assert response.text.endswith('event: stopped\ndata: "exhausted"\n\n')
    assert Decimal("0.009") < provider.bill_usd <= Decimal("0.01")


async def test_a_killed_tenant_and_a_stranger_reach_no_model(
    serve, provider, collector, monkeypatch
):
    monkeypatch.setattr("spendfuse.kill_handlers._handlers", [])
    heard = []
    collector.admin.post("/v1/kills", json={"match": {"tenant": "acme"}, "reason": "unpaid"})
    spendfuse.on_kill(heard.append)
    wait_until(lambda: heard)
    ask = serve(provider.chat())

    killed = await ask("acme")

    assert (killed.status_code, killed.json()) == (429, {"error": "killed"})
    assert "retry-after" not in killed.headers
    assert (await ask("stranger")).status_code == 401
    assert provider.requests == []


async def test_it_runs_without_a_key(serve, example):
    ask = serve(example("wordy_provider").chat_model())

    responses = [await ask("acme") for _ in range(4)]

    assert [response.status_code for response in responses] == [200, 200, 200, 429]
    assert len(streamed_text(responses[2]).split()) == 300
