import pytest

from spendfuse.wire.leases import LeaseName, account_tag
from spendfuse_collector.control import jobs, live_rules
from tests.support.fleet import shift_collector_clock

CENT = 10_000_000


class Borrower:
    """Speaks the lease protocol by hand, in cents, about the `usd` accounts of some rules."""

    def __init__(self, collector, holder, *accounts):
        rules = {rule.name: rule for rule in collector.collector.rules.rules}
        self.collector, self.holder, self.seq = collector, holder, 0
        self.reports = [
            {
                "number": number,
                "tag": account_tag(rules[name], "usd"),
                "key": rules[name].key_for(labels),
                "window_start": None,
                "limit": rules[name].limit["usd"],
                **dict.fromkeys(("spent", "kept", "held", "ceiling"), 0),
            }
            for number, (name, labels) in enumerate(accounts)
        ]

    def ask(self, cents=0, age_seconds=0, **figures):
        """Report these figures on every lease and ask for more. Returns the ceilings."""
        self.seq += 1
        for report in self.reports:
            report |= {name: value * CENT for name, value in figures.items()}
        needs = [(report["number"], report["limit"], cents * CENT) for report in self.reports]
        self.message = {
            "holder": self.holder,
            "seq": self.seq,
            "leases": [dict(report) for report in self.reports],
            "asks": [{"age_seconds": age_seconds, "needs": needs}],
        }
        self.reply = self.collector.app.post("/v1/leases", json=self.message).json()
        for report, grant in zip(self.reports, self.reply["grants"], strict=False):
            report |= {"window_start": grant["window"][0], "ceiling": grant["ceiling"]}
        return [grant["ceiling"] / CENT for grant in self.reply["grants"]]

    @property
    def attributes(self):
        """For a span that these leases paid for."""
        names = [
            str(LeaseName(report["tag"], report["window_start"], self.holder, report["number"]))
            for report in self.reports
        ]
        return {"spendfuse.leases": names}


@pytest.fixture(autouse=True)
def quick_edits(monkeypatch):
    monkeypatch.setattr(jobs, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(live_rules, "_SPREAD_SECONDS", 0.1)


@pytest.fixture
def borrower():
    return Borrower


@pytest.fixture
def clock(monkeypatch):
    return shift_collector_clock(monkeypatch)
