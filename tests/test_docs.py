"""The manual is true: its rules load, its Python runs, and its links and commands exist."""

import ast
import asyncio
import inspect
import re
import textwrap
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple, get_args
from urllib.parse import unquote

import click
import pytest
from standardwebhooks import Webhook

import spendfuse
from spendfuse.errors import Cause
from spendfuse.rules.loader import load_rules, parse_rules
from spendfuse.wire import attributes
from spendfuse_collector.cli.main import main
from spendfuse_collector.replay.trials import run_tests
from tests.support.programs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")])
FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
# Top-level keys of the YAML that other tools read: Kubernetes, Compose, Prometheus, CI...
OTHER_TOOLS = re.compile(r"^(apiVersion|services|scrape_configs|exporters|jobs|repos):", re.M)
# A command and its arguments, up to a comment, a pipe or the command that `run` runs.
COMMAND = re.compile(r"(?:^|[$;&|(] *|=\S+ +)spendfuse +([a-z]+)\b(.*?)(?: -- | # | \| |$)", re.M)


class Block(NamedTuple):
    page: object
    line: int
    kind: str
    text: str

    def __str__(self):
        return f"{name_of(self.page)}:{self.line}"


def name_of(page):
    return str(page.relative_to(ROOT))


def read(page):
    return page.read_text(encoding="utf-8")


def prose_of(page):
    return FENCE.sub("", read(page))


def blocks(*kinds, pages=PAGES):
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[2], textwrap.dedent(found[3]))
        for page, text in zip(pages, map(read, pages), strict=True)
        for found in FENCE.finditer(text)
        if found[2] in kinds
    ]


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "block", [block for block in blocks("yaml") if not OTHER_TOOLS.search(block.text)], ids=str
)
def test_rules_load(block):
    assert parse_rules(block.text, str(block)) != parse_rules("")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=name_of)
def test_the_examples_rules_load(path):
    assert load_rules(path).rules


@pytest.mark.parametrize("block", blocks("yaml test"), ids=str)
def test_tests_of_rules_pass_on_their_pages_first_rules(block, tmp_path):
    (tmp_path / "budget.yaml").write_text(blocks("yaml", pages=[block.page])[0].text)
    (tmp_path / "tests.yaml").write_text(block.text)

    assert {verdict.passed for verdict in run_tests(tmp_path / "tests.yaml")} == {True}


@pytest.fixture
def prelude(guarded, provider, monkeypatch):
    """The names that a page's Python may use without defining them."""
    from langchain_core.output_parsers import StrOutputParser

    guarded()
    monkeypatch.setattr("spendfuse.kill_handlers._handlers", [])
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    llm = provider.chat()
    secret, now = "c2VjcmV0", datetime.now(UTC)
    event = '{"type": "kill.started", "data": {"match": {"tenant": "acme"}}}'
    return {
        "spendfuse": spendfuse,
        "Decimal": Decimal,
        "llm": llm,
        "chain": llm | StrOutputParser(),
        "question": "Where is my order?",
        # For a receiver of webhooks.
        "secret": secret,
        "request_body": event,
        "request_headers": {
            "webhook-id": "1",
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": Webhook(secret).sign("1", now, event),
        },
        "suspend": print,
    }


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_python_runs(block, prelude):
    source = "\n" * block.line + block.text  # so that a traceback shows the page's own lines
    code = compile(source, block.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(result := eval(code, prelude)):
        asyncio.run(result)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    text = re.sub(r"`[^`]*`", "", prose_of(page))
    broken = []
    for link in re.findall(r'(?:\]\(|\b(?:src|srcset|href)=")(?!\w+:)([^)"\s]+)', text):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)

    assert broken == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_and_their_options_exist(page):
    shown = [block.text for block in blocks("sh", "bash", "console", pages=[page])]
    shown += [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose_of(page))]
    unknown = []
    for name, arguments in COMMAND.findall("\n".join(shown).replace("\\\n", " ")):
        context = click.Context(main)
        if (command := main.get_command(context, name)) is None:
            unknown.append(name)
            continue
        options = {
            option
            for parameter in command.get_params(context)
            for option in (*parameter.opts, *parameter.secondary_opts)
        }
        used = re.findall(r"(?<![\w-])--[a-z][a-z-]*", arguments)
        unknown += [f"{name} {option}" for option in used if option not in options]

    assert unknown == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_no_page_installs_by_the_bare_name_which_anyone_could_register(page):
    assert re.findall(r"(?:install|add) +['\"]?spendfuse(?!\S* @)\S*", read(page)) == []


def test_the_python_page_names_the_whole_api_every_cause_and_every_attribute():
    page = read(ROOT / "docs" / "python.md")
    written = [value for name, value in vars(attributes).items() if name.isupper()]
    names = [*spendfuse.__all__, *get_args(Cause), *written]

    assert [name for name in names if f"`{name}" not in page] == []
