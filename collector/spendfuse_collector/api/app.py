"""The collector's HTTP application."""

import importlib
import importlib.util
import pkgutil
from importlib.metadata import version

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from spendfuse_collector import api
from spendfuse_collector.api.errors import handle_errors
from spendfuse_collector.api.gate import Gate
from spendfuse_collector.service import Collector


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
    names = [m.name for m in pkgutil.iter_modules(api.__path__, "spendfuse_collector.api.")]
    for name in [*names, "spendfuse_collector.web.routes"]:
        try:
            router = getattr(importlib.import_module(name), "router", None)
        except ImportError as error:
            print("skipping", name, error, file=__import__("sys").stderr)
            continue
        if router:
            app.include_router(router)
    return app
