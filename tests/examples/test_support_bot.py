import json
import subprocess
import sys
from decimal import Decimal

from tests.support.collector import SPENDFUSE
from tests.support.programs import ROOT


def spendfuse(*arguments):
    done = subprocess.run([*SPENDFUSE, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_runaway_ticket_is_stopped_and_the_others_are_answered():
    bot = (sys.executable, "examples/support_bot.py")
    done = spendfuse("run", "--rules", "examples/budget.yaml", "--", *bot)

    tickets = done.stdout.strip().split("\n\n")
    assert ["BudgetExceeded" in ticket for ticket in tickets] == [False, False, True, False, False]
    assert "Handed to a person" not in "".join(tickets[:2] + tickets[3:])
    assert done.stderr.strip().startswith("Spendfuse: spent $0.2")

    rows = json.loads(spendfuse("report", "--by", "tenant", "--json").stdout)["rows"]
    assert [row["tenant"] for row in rows] == ["initech", "acme", "globex"]
    assert Decimal("0.20") < Decimal(rows[0]["usd"]) < Decimal("0.255")
