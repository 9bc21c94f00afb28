"""The public API as programs use it. Never run: `mypy tests/typing/api.py` checks it.

Under `--strict` an ignore that isn't needed is an error, so each one asserts a mistake is caught.
"""

from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import assert_type

from opentelemetry.sdk.trace import TracerProvider

import spendfuse


def switching_on() -> None:
    spendfuse.SpendfuseInstrumentor().instrument(tracer_provider=TracerProvider())
    assert_type(spendfuse.flush(timeout_seconds=1), bool)


def budgets() -> None:
    with spendfuse.Budget(usd=0.05, tokens=4000, seconds=timedelta(minutes=1)) as budget:
        assert_type(budget, spendfuse.Budget)
    report = budget.report()
    assert_type(report.usd, Decimal)
    assert_type(report.tokens, int)
    assert_type(report.stages["answer"], spendfuse.Report)


def labels_and_runs() -> None:
    with spendfuse.labels(tenant="acme", user=17, session=None), spendfuse.run() as run_id:
        assert_type(run_id, str)
        spendfuse.ensure()


def arithmetic_on_what_is_left() -> None:
    left = spendfuse.remaining()
    assert_type(left["usd"] - Decimal("0.01"), Decimal)
    assert_type(left.get("calls", 0), int)


async def in_a_task() -> None:
    async with spendfuse.Budget(usd=Decimal("0.05"), name="answer") as budget:
        assert_type(budget, spendfuse.Budget)
        await spendfuse.aensure()


def refusals() -> None:
    try:
        spendfuse.ensure()
    except spendfuse.Killed as killed:
        assert_type(killed.reason, str)
    except spendfuse.BudgetExceeded as stop:
        assert_type(stop.retry_at, datetime | None)
        assert_type(stop.rule, str | None)
        assert_type(stop.key, Mapping[str, str])
    except spendfuse.ConfigurationError:
        raise


@spendfuse.on_kill
def drain(kill: spendfuse.Kill) -> str:
    return kill.reason


@spendfuse.on_kill
async def drain_in_a_task(kill: spendfuse.Kill) -> None:
    assert_type(kill.expires_at, datetime | None)
    assert_type(drain(kill), str)


def mistakes(stop: spendfuse.BudgetExceeded) -> bool:
    spendfuse.Budget(0.05)  # type: ignore[call-arg]
    spendfuse.Budget(dollars=5)  # type: ignore[call-arg]
    spendfuse.Budget(calls=2.5)  # type: ignore[arg-type]
    spendfuse.on_kill(lambda: None)  # type: ignore[type-var]
    spendfuse.remainder()  # type: ignore[attr-defined]
    return stop.cause == "exausted"  # type: ignore[comparison-overlap]
