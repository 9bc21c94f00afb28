"""A real model behind a real OpenAI-compatible server, judged by that server's own counters.

Needs llama.cpp's `llama-server` on PATH, and downloads 270 MB of weights:

    pip install gguf huggingface-hub ml-dtypes safetensors
    pytest -m opt_in tests/test_real_model.py
"""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

import spendfuse
from tests.support.collector import wait_until
from tests.support.postgres import free_port
from tests.support.provider_clients import chat_model

pytestmark = [pytest.mark.opt_in, pytest.mark.timeout(900)]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRICES = "prices: {smollm2: {input: 2, output: 10, max_output_tokens: 4096}}\n"
INPUT_NANO_USD, OUTPUT_NANO_USD = 2_000, 10_000
STORY = "Write a long story about a lighthouse."


class Server:
    def __init__(self, client):
        self.client = client

    def chat(self, *, endless=False, **options):
        # With no prompt cache, the server's counter of prompt tokens counts them all.
        extra = {"cache_prompt": False, "ignore_eos": endless}
        url = str(self.client.base_url)
        return chat_model(url, model="smollm2", temperature=0, extra_body=extra, **options)

    def is_ready(self):
        with contextlib.suppress(httpx2.TransportError):
            return self.client.get("/health").status_code == 200

    def counters(self):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {sample.name.removeprefix("llamacpp:"): sample.value for sample in samples}

    def wait_until_idle(self):
        wait_until(lambda: not self.counters()["requests_processing"], what="generation to stop")

    def tokens(self):
        """Input and output, of the requests that ran to their end."""
        self.wait_until_idle()
        counters = self.counters()
        return int(counters["prompt_tokens_total"]), int(counters["tokens_predicted_total"])


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    from tests.support.smollm import write_gguf

    path = tmp_path_factory.mktemp("model") / "smollm2.gguf"
    write_gguf(MODEL, path)
    yield path
    path.unlink()


@pytest.fixture
def server(weights):
    """A new one for each test, so that its counters start at 0."""
    port = free_port()
    command = f"nice llama-server --port {port} --alias smollm2 --threads 1 --parallel 1"
    command += " --ctx-size 4096 --metrics --offline --model"
    with (
        subprocess.Popen([*command.split(), weights]) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client,
    ):
        try:
            server = Server(client)
            wait_until(lambda: process.poll() is not None or server.is_ready(), what="the server")
            assert process.poll() is None, "llama-server did not start"
            yield server
        finally:
            process.kill()


async def test_our_token_counts_equal_the_servers(server, guarded):
    spans = guarded(PRICES)
    llm = server.chat(max_tokens=24)

    assert "Paris" in llm.invoke("What is the capital of France?").text
    await llm.ainvoke([("system", "Be brief."), ("user", "用中文写 12345 🙂")])
    assert "".join(chunk.text for chunk in llm.stream(STORY))
    assert "".join([chunk.text async for chunk in llm.astream("Name three colours.")])

    input_tokens, output_tokens = server.tokens()
    print(f"the server counted {input_tokens} tokens in and {output_tokens} out")
    assert sum(spans.of("gen_ai.usage.input_tokens")) == input_tokens
    assert sum(spans.of("gen_ai.usage.output_tokens")) == output_tokens
    assert spans.nano_usd() == input_tokens * INPUT_NANO_USD + output_tokens * OUTPUT_NANO_USD
    assert spans.of("spendfuse.cost.source") == ["list"] * 4


@pytest.mark.parametrize("max_tokens", [48, None])
def test_a_cap_holds_with_eight_callers_and_a_model_that_never_ends(server, guarded, max_tokens):
    spans = guarded(PRICES + "rules: [{name: cap, per: process, limit: {usd: 0.004}}]")
    llm = server.chat(endless=True, max_tokens=max_tokens)

    def spend(_):
        with pytest.raises(spendfuse.BudgetExceeded) as stop:
            while True:
                llm.invoke(STORY)
        return stop.value.rule

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(spend, range(8))) == {"cap"}

    input_tokens, output_tokens = server.tokens()
    bill_nano_usd = input_tokens * INPUT_NANO_USD + output_tokens * OUTPUT_NANO_USD
    print(f"the server's tokens cost ${bill_nano_usd / 1e9} under a cap of $0.004")
    assert 2_800_000 <= bill_nano_usd <= 4_000_000
    assert spans.nano_usd() == bill_nano_usd


def test_a_stream_that_is_cut_stops_generating(server, guarded):
    spans = guarded(PRICES + "rules: [{name: reply, per: call, limit: {seconds: 10}}]")
    chunks = []

    with pytest.raises(spendfuse.BudgetExceeded) as stop:
        chunks.extend(server.chat(endless=True).stream(STORY))

    server.wait_until_idle()
    generated = server.counters()["n_decode_total"]
    [counted] = spans.of("gen_ai.usage.output_tokens")
    print(f"{len(chunks)} chunks read, {generated:.0f} tokens generated, {counted} estimated")
    assert (stop.value.cause, spans.of("spendfuse.outcome")) == ("deadline", ["cut"])
    assert stop.value.partial.text == "".join(chunk.text for chunk in chunks) != ""
    # Left alone, it would have gone on to the end of its 4,096-token context.
    assert generated < len(chunks) + 50
