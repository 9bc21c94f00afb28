import jsonschema_rs
import pytest
import yaml

from spendfuse.rules.schema import rules_schema


def test_the_schema_accepts_a_file_with_every_key(every_key):
    schema = rules_schema()
    assert jsonschema_rs.meta.is_valid(schema)
    # Editors read YAML 1.2, where 9:00 is text.
    jsonschema_rs.validate(schema, yaml.safe_load(every_key.replace("9:00", "'9:00'")))


@pytest.mark.parametrize(
    ("keys", "valid"),
    [
        ({"window": "Daily"}, True),
        ({"window": "year"}, False),
        ({"limt": {}}, False),
        ({"limit": {"dollars": 1}}, False),
    ],
)
def test_the_schema_tells_spellings_from_mistakes(keys, valid):
    rule = {"name": "a", "limit": {"usd": "$5"}} | keys
    assert jsonschema_rs.is_valid(rules_schema(), {"rules": [rule]}) is valid
