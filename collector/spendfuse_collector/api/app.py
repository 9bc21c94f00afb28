"""The collector's HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from spendfuse_collector.api import (
    actions,
    alerts,
    audit,
    budgets,
    health,
    kills,
    leases,
    metrics,
    replay,
    runs,
    slack,
    spend,
    state,
    traces,
)
from spendfuse_collector.api.errors import handle_errors
from spendfuse_collector.api.gate import Gate
from spendfuse_collector.service import Collector
from spendfuse_collector.web import routes as dashboard

_PARTS = (
    traces,
    leases,
    state,
    spend,
    runs,
    audit,
    replay,
    budgets,
    kills,
    actions,
    alerts,
    slack,
    health,
    metrics,
    dashboard,
)


def create_app(collector: Collector) -> FastAPI:
    # Serves the /docs page's script and styles itself, not from a CDN.
    app = FastAPIOffline(
        title="Spendfuse",
        version=version("spendfuse"),
        summary="Spans in; reports, budgets and kills out.",
        static_url="/docs/static",
        redoc_url=None,
        # An exporter takes a redirect for success, and drops its batch.
        redirect_slashes=False,
    )
    app.state.collector = collector
    app.add_middleware(Gate)
    handle_errors(app)
    for part in _PARTS:
        app.include_router(part.router)
    return app
