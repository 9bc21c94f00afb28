import random

import pytest
import yaml

from spendfuse.rules.document import MAX_FILE_BYTES
from spendfuse.rules.loader import load_rules, parse_rules
from spendfuse.rules.model import RuleSet
from spendfuse.rules.problems import RulesError


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("limt: {usd: 1}", "did you mean `limit`?"),
        ("limit: {cost: 1}", "did you mean `usd`?"),
        ("limit: {}", "names what it counts"),
        ("limit: 5", "names what it counts"),
        ("per: run", "`limit` is missing"),
        ("limit: {usd: 1}, Limit: {usd: 2}", "given twice"),
        ("limit: {usd: 1, usd: 2}", "duplicate key `usd`"),
        ("limit: {usd: 1,200}", "`1,200` is ambiguous inside braces"),
        ("limit: {usd: $1,200.50}", "write $1200.50"),
        ("limit: {usd: 0,50}", "write 0.50"),
        ("limit: {usd:5}", "space after the colon"),
        ("per: call, limit: {calls: 1}", "`calls` can't be limited with `per: call`"),
        ("per: tenant, limit: {seconds: 1}", "needs `per: call` or `per: run`"),
        ("per: run, limit: {messages: 1}", "`messages` needs `per: call`"),
        ("per: process, limit: {branches: 1}", "`branches` needs `per: run`"),
        ("per: [run, model], limit: {tool_repeats: 1}", "outside model calls"),
        ("per: run, window: day, limit: {node_visits: 1}", "takes no `window`"),
        ("per: run, action: downgrade, to: {a: b}, limit: {seconds: 1}", "can't act on `seconds`"),
        ("limit: {usd: 1}, overrides: [{match: {user: a}, limit: {branches: 1}}]", "`per: run`"),
        *(
            (f"limit: {{usd: 1}}, {keys}", cause)
            for keys, cause in [
                ("per: [call, run]", "can't be combined"),
                ("per: tennant", "did you mean `tenant`?"),
                ("per: day", "did you mean `window: day`?"),
                ("per: Daily", "did you mean `window: day`?"),
                ("per: sesion", "did you mean `session`?"),
                ("per: uesr", "did you mean `user`?"),
                ("per: runs", "did you mean `run`?"),
                ("per: requests", "did you mean `run`?"),
                ("match: {tenantId: a}", "did you mean `tenant`? If not, declare it"),
                ("match: {usd: 1}", "a meaning of its own"),
                ("match: {run: abc}", "can only go in `per`"),
                ("match: {tenant: a, Tenant: b}", "given twice"),
                ("match: {tenant: []}", "matches nothing"),
                ("match: {tenant: \u201cacme\u201d}", "curly quotes"),
                ("match: {tenant: !acme x}", "tags"),
                ("match: {tenant: *}", "starts with * in quotes"),
                ('match: {tenant: "${T}"}', "only read under `receivers`"),
                ("window: year", "use minute, hour, day, week or month"),
                ("window: day, per: call", "takes no `window`"),
                ("timezone: Europe/Berln", "did you mean `Europe/Berlin`?"),
                ("timezone: ../../etc/passwd", "unknown time zone"),
                ("action: blok", "did you mean `block`?"),
                ("action: trim, per: run", "needs `per: call`"),
                ("action: kill, per: run", "for shared rules"),
                ("action: wait", "needs a `window`"),
                ("action: downgrade", "needs `to`"),
                ("action: downgrade, per: call, to: {a: b}", "starts afresh"),
                ("to: {a: b}", "is for `action: downgrade`"),
                ("action: downgrade, to: {gpt-4*: b}", "no globs"),
                ("alert: {at: [0.8]}", "write 80% or 0.8%"),
                ("alert: {to: []}", "`to` is empty"),
                ("alert: {forecast: true}", "end of a `window`"),
                ("alert: {spike: 5x}, per: run", "for shared rules"),
                ("alert: {spike: 0.5x}", "above 1"),
            ]
        ),
    ],
)
def test_a_rule_that_cannot_work_is_rejected_by_name(problems, keys, cause):
    [(line, message)] = problems(f"rules:\n  - {{name: a, {keys}}}\n")
    assert line == 2
    assert cause in message


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("rules:\n\t- name: a\n", 2, "spaces, not tabs"),
        ("rules:\n  - name: a\n    limit: {usd: 1\n  - name: b\n", 3, "are closed"),
        ("rules:\n  - name: a\n   limit: {usd: 1}\n", 3, "indentation"),
        ("rules:\n  - name: a\n    limit: usd: 1\n", 3, "in braces"),
        ("rules:\n  - name: a\n    window:\n    limit: {usd: 1}\n", 3, "has no value"),
        ("require:\n  tenant: a, b\n", 2, "ambiguous"),
        ("rules: []\n---\nrules: []\n", 3, "second document"),
        ("```yaml\nrules: []\n```\n", 1, "Markdown fence"),
        ("timezone\u00a0: 'UTC'\u00a0\nrules: []\n", 1, "no-break"),
        ("- name: a\n", 1, "rules"),
        ("rules:\n  a: {limit: {usd: 1}}\n", 1, "expected a list"),
        ("labels: {plan: tier}\nrequire: {Plan: paid}\n", 2, "did you mean `plan`?"),
        ("retention: 6M\n", 1, "at least a day"),
        ("labels: {model: m}\n", 1, "sets `model` itself"),
        ("labels: {usd: m}\n", 1, "another name"),
        ("public_url: example.com\n", 1, "https://"),
        ("prices:\n  m: {}\n", 2, "needs `like"),
        ("receivers:\n  a:\n    slack: {webhook_url: ${URL}}\n", 3, '"${NAME}"'),
        ("receivers:\n  a:\n    webhook: {url: 'http://h', secret: $KEY}\n", 3, '"${NAME}"'),
        ("receivers:\n  a:\n    slack: {webhook_url: 'http://h', app_token: t}\n", 3, "`users`"),
        ("receivers:\n  a: {digest: '09:00'}\n", 2, "either `slack` or `webhook`"),
        ("\n# caf\u00e9\nrules: []\n".encode("latin-1"), 2, "UTF-8"),
    ],
)
def test_a_mistake_in_the_file_has_its_line_and_cause(problems, text, line, cause):
    [problem] = problems(text)
    assert problem.line == line
    assert cause in problem.message


def test_every_mistake_is_reported_at_once(problems):
    found = problems(
        """\
rules:
  - name: a
    per: call
    limt:
      usd: lots
      calls: 3
    action: kill
  - name: a
    Window: dayly
    limit: {usd: 1}
    alert: {to: [nobody]}
receivers: {ops: {webhook: {url: "http://h"}}}
"""
    )
    assert [line for line, _ in found] == [4, 5, 6, 7, 8, 9, 11]


@pytest.mark.parametrize(
    "receiver",
    [
        "slack: https://h.example/hunter2",
        "slack: {https://h.example/hunter2}",
        "slack: {webhook_url: h.example/hunter2}",
        "slack: {webhook_url: 'https://h.example/hunter2}",
        "https://h.example/hunter2: 1",
        "webhook: {url: 'https://h.example:hunter2/', secret: [hunter2]}",
        "webhook: {url: 'https://h.example', secret: *hunter2}",
    ],
)
def test_a_mistake_never_shows_a_secret(problems, receiver):
    assert "hunter2" not in str(problems(f"receivers:\n  ops:\n    {receiver}\n"))


def test_a_files_text_cannot_drive_the_terminal():
    with pytest.raises(RulesError) as caught:
        parse_rules('"\\e[2Jx": 1', "budget.yaml")
    assert str(caught.value).startswith("budget.yaml:1: unknown key `\\x1b[2Jx`")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_editors_save_them(tmp_path, every_key, encoding, newline):
    path = tmp_path / "budget.yaml"
    path.write_text(f"---\n# café\n{every_key}", encoding=encoding, newline=newline)
    assert load_rules(path) == parse_rules(every_key)


def test_keywords_and_amounts_are_read_as_people_type_them():
    typed = """\
TimeZone: europe/berlin
x-common: &common {Window: Daily, ACTION: Wait, Max-Wait: 1.5 min}
Rules:
  - <<: *common
    Name: a
    Per: Tenant,Model
    Limit:
      USD: $1,200.50
      Input Tokens: 1.5M
    Alert: {At: [100, 80 %], Forecast: Yes, Spike: 5X}
"""
    tidy = """\
timezone: Europe/Berlin
rules:
  - name: a
    per: [tenant, model]
    window: day
    action: wait
    max_wait: 90
    limit: {usd: 1200.5, input_tokens: 1500000}
    alert: {at: [80%, 100%], forecast: true, spike: 5}
"""
    assert parse_rules(typed) == parse_rules(tidy)


def test_a_key_beats_one_that_is_merged_in():
    text = "rules:\n- &a {name: a, window: day, limit: {usd: 1}}\n- {name: b, <<: *a, Window: hour}"
    assert [(r.name, r.window) for r in parse_rules(text).rules] == [("a", "day"), ("b", "hour")]


@pytest.mark.parametrize("label", ["plan", "team", "mode", "version", "tenant_tier", "app.env"])
@pytest.mark.parametrize(
    "text",
    [
        "require: {LABEL: x}",
        "rules: [{name: a, limit: {usd: 1}, per: [run, LABEL]}]",
        "rules: [{name: a, limit: {usd: 1}, match: {LABEL: x}}]",
        "rules: [{name: a, limit: {usd: 1}, overrides: [{match: {LABEL: x}, limit: {usd: 2}}]}]",
    ],
)
def test_an_undeclared_label_is_read_from_the_key_of_its_name(text, label):
    rules = parse_rules(text.replace("LABEL", label))
    for copy in (rules, RuleSet.from_wire(rules.to_wire())):
        assert copy.label_keys() == RuleSet().label_keys() | {label: (label,)}


def test_each_part_of_a_file_loads_alone(every_key):
    whole = yaml.load(every_key, yaml.BaseLoader)
    parts = [{key: value} for key, value in whole.items()]
    for part in parts + [{"rules": [rule]} for rule in whole["rules"]]:
        assert parse_rules(yaml.safe_dump(part)) != RuleSet()


def test_values_that_spendfuse_writes_in_lower_case_match_as_people_type_them():
    match = "{trial: True, provider: OpenAI, tenant: Acme}"
    text = f"rules: [{{name: a, limit: {{usd: 1}}, match: {match}, alert: {{spike: off}}}}]"
    [rule] = parse_rules(text).rules
    assert rule.applies({"trial": "true", "provider": "openai", "tenant": "Acme"})
    assert rule.applies({"trial": "True", "provider": "openai", "tenant": "Acme"})
    assert not rule.applies({"trial": "true", "provider": "openai", "tenant": "acme"})
    assert rule.alert.spike is None


def test_values_stay_text():
    rules = parse_rules("require: {tenant: [007, no, 42, 1.10, 2027-01-01, 1:30]}")
    assert rules.require == {"tenant": ("007", "no", "42", "1.10", "2027-01-01", "1:30")}


@pytest.mark.parametrize("text", ["", "# nothing yet\n", "rules:\n", "---\nrules: []\n---\n"])
def test_every_top_level_key_is_optional(text):
    assert parse_rules(text) == RuleSet()


def bomb(level):
    lines = [f"x-{n}: &n{n} {level.format(', '.join([f'*n{n - 1}'] * 9))}" for n in range(1, 15)]
    return "\n".join(["x-0: &n0 {a: b}", *lines])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#" * (MAX_FILE_BYTES + 1), "1 MiB"),
        (bomb("[{}]"), "aliases written out"),
        (bomb("{{<<: [{}]}}"), "aliases written out"),
        ("rules: [" + "{}, " * 1001 + "]", "1,000 rules"),
        ("rules: &a [*a]", "no anchor"),
        ("[" * 500_000, "nested"),
        ("x-0: &n0 []\n" + "".join(f"x-{n + 1}: &n{n + 1} [*n{n}]\n" for n in range(99)), "nested"),
    ],
    ids=["large", "aliases", "merges", "rules", "cycle", "deep", "deep by aliases"],
)
def test_a_file_past_the_limits_is_refused(problems, text, cause):
    [problem] = problems(text)
    assert cause in problem.message


def test_a_file_that_cannot_be_read_says_why(tmp_path):
    with pytest.raises(RulesError, match=r"none\.yaml: can't be read: No such file"):
        load_rules(tmp_path / "none.yaml")
    with pytest.raises(RulesError, match="can't be read"):
        load_rules(tmp_path)


def test_a_damaged_file_is_either_rejected_or_survives_the_wire(every_key):
    chance = random.Random(1)
    scraps = [*"{}[]:,-*&!'\"\n\t\0%$ ?", "", "null", "[]", "{}", "<<: ", "1e99", "\ud800"]
    accepted = 0
    for _ in range(400):
        at = chance.randrange(len(every_key))
        text = every_key[:at] + chance.choice(scraps) + every_key[at + chance.randrange(12) :]
        try:
            rules = parse_rules(text)
        except RulesError:
            continue
        accepted += 1
        assert RuleSet.from_wire(rules.to_wire()) == rules.model_copy(update={"receivers": {}})
    assert 0 < accepted < 200
