"""The bill that some providers put in their usage report."""

from collections.abc import Mapping
from typing import Any

_NANO_PER_USD = 10**9
_XAI_TICKS_PER_USD = 10**10
_SENSELESS_USD = 10**6


def billed_nano_usd(report: Mapping[str, Any]) -> int | None:
    cost = report.get("cost")  # OpenRouter, and gateways that copy it
    ticks = report.get("cost_in_usd_ticks")  # xAI; those who resell it leave this at 0
    if cost is None and not ticks:
        return None
    if isinstance(cost, dict):  # Perplexity
        cost = cost.get("total_cost")
    amounts = [cost]
    if report.get("is_byok"):
        # With the user's own key, `cost` is only the router's fee.
        details = report.get("cost_details")
        amounts.append(
            details.get("upstream_inference_cost") if isinstance(details, dict) else None
        )
    elif cost is None and isinstance(ticks, int):
        amounts = [min(ticks, _SENSELESS_USD * _XAI_TICKS_PER_USD) / _XAI_TICKS_PER_USD]
    usd = 0.0
    for amount in amounts:
        if not isinstance(amount, int | float) or not 0 <= amount < _SENSELESS_USD:
            return None
        usd += amount
    return round(usd * _NANO_PER_USD)
