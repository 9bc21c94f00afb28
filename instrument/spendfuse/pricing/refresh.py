"""Keeps the price list fresh, for those who ask. Nothing is downloaded otherwise."""

import os
import threading
import time

from spendfuse import faults

VARIABLE = "SPENDFUSE_REFRESH_PRICES"
_INTERVAL_SECONDS = 3600


def start_refreshing_if_asked() -> None:
    setting = os.environ.get(VARIABLE, "").strip()
    if setting.lower() in ("", "0", "false", "no", "off"):
        return
    url = setting if setting.startswith(("https://", "http://")) else None
    if url is None and setting.lower() not in ("1", "true", "yes", "on"):
        faults.warn_once(VARIABLE, f"{VARIABLE} must be `true` or a URL; prices are not refreshed")
        return

    def start() -> None:
        threading.Thread(target=_refresh, args=(url,), name="spendfuse-prices", daemon=True).start()

    start()
    # genai-prices' own updater would not come back in a forked worker.
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start)


def _refresh(url: str | None) -> None:
    from genai_prices.data_snapshot import set_custom_snapshot
    from genai_prices.update_prices import DEFAULT_UPDATE_URL, UpdatePrices

    updater = UpdatePrices(url=url or DEFAULT_UPDATE_URL)
    while True:
        try:
            snapshot = updater.fetch()
            if snapshot is None or not snapshot.providers:
                raise ValueError("no prices")
            set_custom_snapshot(snapshot)
        except Exception as error:
            # Only its type: the message may quote a URL that holds a password.
            problem = f"could not refresh prices ({type(error).__name__}); keeping those in hand"
            faults.warn_once(problem, problem)
        time.sleep(_INTERVAL_SECONDS)
