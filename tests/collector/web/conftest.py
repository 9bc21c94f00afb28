import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

# Without these, Chromium calls home at every start.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


# Playwright runs an event loop in this thread, so it must be gone before any async test starts.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        reason = "the dashboard's browser tests need chromium on PATH"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def open_tab(browser):
    """`open_tab(collector, role="admin", **context)`. A script's error or a refused style fails."""
    contexts, problems = [], []

    def note(message):
        # A page that answers 4xx is logged as an error too.
        if message.type == "error" and "status of 40" not in message.text:
            problems.append(message.text)

    def open_one(collector, role="admin", **options):
        context = browser.new_context(base_url=collector.url, **options)
        contexts.append(context)
        context.set_default_timeout(60_000)
        if role:
            context.request.post("/login", form={"token": collector.tokens[role]}, max_redirects=0)
        tab = context.new_page()
        tab.on("console", note)
        tab.on("pageerror", problems.append)
        return tab

    yield open_one
    for context in contexts:
        context.close()
    assert problems == []
