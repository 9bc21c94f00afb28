"""Routes that list shared accounts, set and raise their limits, and free their credit."""

from collections.abc import Awaitable, Mapping
from datetime import datetime
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, WithJsonSchema, field_validator

from spendfuse.rules.measures import BILLED_MEASURES, Measure, json_amount, parse_amount
from spendfuse.rules.model import Action
from spendfuse_collector.api.auth import Admin, CollectorDep, Read
from spendfuse_collector.api.origin import Origin
from spendfuse_collector.budgets import limits
from spendfuse_collector.budgets.listing import BudgetRow, list_budgets
from spendfuse_collector.control.kills import LONGEST_REASON

router = APIRouter()

T = TypeVar("T")
JsonAmount = str | int | float
_Amount = Annotated[int | None, WithJsonSchema({"type": ["string", "number"]})]
_Reason = Annotated[str, Field(max_length=LONGEST_REASON)]


class Budget(BaseModel):
    rule: str
    key: dict[str, str] = Field(description='The labels of the account; "" where one is missing.')
    measure: Measure
    limit: JsonAmount
    spent: JsonAmount
    held: JsonAmount
    resets_at: datetime | None
    action: Action
    exhausted: bool

    @classmethod
    def of(cls, row: BudgetRow) -> "Budget":
        return cls(
            rule=row.rule,
            key=dict(row.key),
            measure=row.measure,
            limit=json_amount(row.measure, row.limit),
            spent=json_amount(row.measure, row.spent),
            held=json_amount(row.measure, row.held),
            resets_at=row.resets_at,
            action=row.action,
            exhausted=row.exhausted,
        )


class Budgets(BaseModel):
    rows: list[Budget]


class ReleasedBudget(Budget):
    released: JsonAmount


class ReleasedBudgets(BaseModel):
    rows: list[ReleasedBudget]


class Limits(BaseModel):
    """The whole limit, not an amount to add."""

    model_config = ConfigDict(extra="forbid")

    usd: _Amount = None
    tokens: _Amount = None
    input_tokens: _Amount = None
    output_tokens: _Amount = None
    calls: _Amount = None
    reason: _Reason = ""

    @field_validator(*BILLED_MEASURES, mode="before")
    @classmethod
    def _read_amount(cls, value: object, info: ValidationInfo) -> int:
        measure: Any = info.field_name
        return parse_amount(measure, value)

    def amounts(self) -> dict[Measure, int]:
        return {m: getattr(self, m) for m in BILLED_MEASURES if m in self.model_fields_set}


class ReleaseRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rule: str | None = Field(None, description="Default: every rule.")
    key: dict[str, str] = Field({}, description="Only the accounts with these labels.")
    reason: _Reason = ""


async def _labels_of(request: Request) -> Mapping[str, str]:
    if len(request.query_params.multi_items()) > len(request.query_params):
        raise HTTPException(422, "a label is given twice; name one account")
    return dict(request.query_params)


KeyLabels = Annotated[Mapping[str, str], Depends(_labels_of)]


@router.get("/v1/budgets")
async def show_budgets(
    collector: CollectorDep,
    _: Read,
    q: Annotated[str, Query(max_length=1000, description="Part of a rule's name or a key.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Budgets:
    """The accounts of the current windows, fullest first."""
    rows = collector.db.read(list_budgets, collector.rules, search=q, limit=limit, offset=offset)
    return await _budgets(rows)


@router.put("/v1/limits/{rule}")
async def set_limit(
    rule: str, body: Limits, key: KeyLabels, collector: CollectorDep, origin: Origin, _: Admin
) -> Budgets:
    """Give the account that the query names (`?tenant=acme`) its own limit, in every window."""
    arguments = (collector.rules, rule, key, body.amounts())
    return await _budgets(
        collector.db.write(limits.set_limit, *arguments, reason=body.reason, origin=origin)
    )


@router.delete("/v1/limits/{rule}")
async def remove_limit(
    rule: str, key: KeyLabels, collector: CollectorDep, origin: Origin, _: Admin
) -> Budgets:
    """Put the account that the query names back under its rule's limit."""
    arguments = (collector.rules, rule, key, None)
    return await _budgets(
        collector.db.write(limits.set_limit, *arguments, reason="", origin=origin)
    )


@router.post("/v1/limits/{rule}/raise")
async def raise_limit(
    rule: str, body: Limits, key: KeyLabels, collector: CollectorDep, origin: Origin, _: Admin
) -> Budgets:
    """Lift the limit of the account that the query names, until its window ends."""
    arguments = (collector.rules, rule, key, body.amounts())
    return await _budgets(
        collector.db.write(limits.raise_limit, *arguments, reason=body.reason, origin=origin)
    )


@router.post("/v1/releases")
async def release(
    body: ReleaseRequest, collector: CollectorDep, origin: Origin, _: Admin
) -> ReleasedBudgets:
    """Free the credit of silent processes, and what is kept for calls with an unknown outcome."""
    arguments = (collector.rules, body.rule, body.key)
    released = await _refusing(
        collector.db.write(limits.release, *arguments, reason=body.reason, origin=origin)
    )
    return ReleasedBudgets(
        rows=[
            ReleasedBudget(
                **dict(Budget.of(one.budget)), released=json_amount(one.budget.measure, one.amount)
            )
            for one in released
        ]
    )


async def _budgets(rows: Awaitable[list[BudgetRow]]) -> Budgets:
    return Budgets(rows=[Budget.of(row) for row in await _refusing(rows)])


async def _refusing(work: Awaitable[T]) -> T:
    try:
        return await work
    except ValueError as error:
        status = 404 if isinstance(error, limits.UnknownRuleError) else 422
        raise HTTPException(status, str(error)) from None
