"""A real guarded process that makes model calls when it is told to, a JSON line for each."""

import asyncio
import json
import os
import queue
import subprocess
import sys
import threading
from pathlib import Path

INSTRUMENT = str(Path(sys.executable).with_name("opentelemetry-instrument"))
NO_EXPORTERS = {f"OTEL_{kind}_EXPORTER": "none" for kind in ("TRACES", "METRICS", "LOGS")}


class Puppet:
    """`with Puppet(provider.url, collector.env) as program: program.ask("invoke", "acme")`."""

    def __init__(self, provider_url, env, launcher=(INSTRUMENT,)):
        self.process = subprocess.Popen(
            [*launcher, sys.executable, "-P", __file__, provider_url],
            env=os.environ | NO_EXPORTERS | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.kills = []  # what its `on_kill` was given
        self._answers = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            self.finish()
        finally:
            self.process.kill()
            self._reader.join()
            self.process.stdout.close()

    def tell(self, how, tenant):
        """`how` is invoke, ainvoke, stream, astream or subgraph."""
        print(json.dumps([how, tenant]), file=self.process.stdin, flush=True)

    def answer(self):
        """`ok`, or the cause of the refusal."""
        return self._answers.get(timeout=90)

    def ask(self, how, tenant):
        self.tell(how, tenant)
        return self.answer()

    def finish(self):
        self.process.stdin.close()
        return self.process.wait(60)

    def _read(self):
        for line in self.process.stdout:
            said = json.loads(line)
            (self.kills.append if isinstance(said, dict) else self._answers.put)(said)
        self._answers.put("the program has ended")


def _say(value):
    os.write(1, f"{json.dumps(value)}\n".encode())


def _looping_subgraph(model):
    from langgraph.graph import START, StateGraph

    async def think(state):
        try:
            await model.ainvoke("Think.")
        except Exception:  # as agents do
            await asyncio.sleep(0)
        return state

    inner = StateGraph(dict).add_node(think).add_edge(START, "think").add_edge("think", "think")
    outer = StateGraph(dict).add_node("research", inner.compile()).add_edge(START, "research")
    return outer.compile()


def _obey(provider_url):
    from langchain_openai import ChatOpenAI

    import spendfuse

    model = ChatOpenAI(model="gpt-4o", base_url=f"{provider_url}/v1", api_key="key", max_retries=0)
    spendfuse.on_kill(lambda kill: _say({"id": kill.id, "reason": kill.reason}))

    async def astream(config):
        async for _ in model.astream("Hello.", config):
            pass

    with asyncio.Runner() as runner:
        ways = {
            "invoke": lambda config: model.invoke("Hello.", config),
            "ainvoke": lambda config: runner.run(model.ainvoke("Hello.", config)),
            "stream": lambda config: list(model.stream("Hello.", config)),
            "astream": lambda config: runner.run(astream(config)),
            "subgraph": lambda config: runner.run(_looping_subgraph(model).ainvoke({}, config)),
        }
        for line in sys.stdin:
            how, tenant = json.loads(line)
            try:
                ways[how]({"metadata": {"tenant": tenant}})
                _say("ok")
            except spendfuse.BudgetExceeded as stop:
                assert isinstance(stop, spendfuse.Killed) == (stop.cause == "killed")
                _say(stop.cause)


if __name__ == "__main__":
    _obey(sys.argv[1])
