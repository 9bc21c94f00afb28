"""A Celery app whose broker and results are SQLite files."""

import os

from celery import Celery


def celery_app(folder):
    return Celery(
        broker=f"sqla+sqlite:///{folder}/broker.db",
        backend=f"db+sqlite:///{folder}/results.db",
        set_as_current=False,
    )


if folder := os.environ.get("CELERY_FOLDER"):
    import hosted

    app = celery_app(folder)
    app.conf.worker_prefetch_multiplier = 0
    app.task(hosted.ask, name="ask")
