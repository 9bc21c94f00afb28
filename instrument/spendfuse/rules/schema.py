"""The JSON Schema of a rules file, made from the rule types."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from spendfuse.rules.model import RuleSet


def rules_schema() -> dict[str, Any]:
    schema = RuleSet.model_json_schema(schema_generator=_ForEditors)
    return {
        "$schema": _ForEditors.schema_dialect,
        **schema,
        "title": "Spendfuse rules",
        "patternProperties": {"^x-": {"description": "Holds YAML anchors."}},
    }


class _ForEditors(GenerateJsonSchema):
    """Leaves out what an editor would offer to insert, and that a person shouldn't type."""

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
