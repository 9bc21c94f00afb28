"""A Celery app whose broker and results are files."""

import os
from pathlib import Path

from celery import Celery


def celery_app(folder):
    app = Celery(broker="filesystem://", backend=f"file://{folder}", set_as_current=False)
    places = dict.fromkeys(("data_folder_in", "data_folder_out"), str(Path(folder, "queue")))
    app.conf.broker_transport_options = places | {
        "control_folder": str(Path(folder, "control")),
        "polling_interval": 0.05,
    }
    app.conf.worker_prefetch_multiplier = 0
    return app


if folder := os.environ.get("CELERY_FOLDER"):
    import hosted

    app = celery_app(folder)
    app.task(hosted.ask, name="ask")
