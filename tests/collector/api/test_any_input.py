import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.spans import our_span

RULES = "rules: [{name: daily, per: tenant, window: day, limit: {usd: 1}}]"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_schemathesis_finds_no_server_error(start_collector, database_url, tmp_path):
    collector = start_collector(RULES, database_url)
    collector.send(our_span(tenant="acme"))
    # Real names some of the time, so that requests get past the look-up.
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.rules]\nvalues = ["daily"]\n'
        '[parameters]\n"path.rule" = { dictionary = "rules", probability = 0.8 }\n'
    )
    options = {
        "--header": f"Authorization: Bearer {collector.tokens['admin']}",
        "--checks": "not_a_server_error",
        "--phases": "coverage,fuzzing",
        "--max-examples": "15",
        "--seed": "1",
        "--request-timeout": "60",
        "--suppress-health-check": "all",
    }
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{collector.url}/openapi.json",
    ]

    done = subprocess.run(
        [*command, *(f"{name}={value}" for name, value in options.items())],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout + done.stderr
    assert "generated" in done.stdout
