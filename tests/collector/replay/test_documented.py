import re
from pathlib import Path

from spendfuse.rules.loader import parse_rules
from spendfuse_collector.replay.trials import run_tests

PAGE = (Path(__file__).parents[3] / "docs" / "rules.md").read_text(encoding="utf-8")


def test_the_pages_rules_are_valid_and_pass_the_pages_tests(tmp_path):
    examples = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    for example in examples:
        parse_rules(example)
    [tests] = re.findall(r"```yaml test\n(.*?)```", PAGE, re.DOTALL)
    (tmp_path / "budget.yaml").write_text(examples[0])
    (tmp_path / "tests.yaml").write_text(tests)
    assert [verdict.passed for verdict in run_tests(tmp_path / "tests.yaml")] == [True, True]
