"""The JSON Schema of a written report. As a script, writes it to the path given."""

import json
import sys
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import FloatSchema

from .files import NOT_FINITE, write_atomically
from .model import Report


class _AsWritten(GenerateJsonSchema):
    def float_schema(self, schema: FloatSchema) -> JsonSchemaValue:
        return {"anyOf": [super().float_schema(schema), {"enum": list(NOT_FINITE.values())}]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # it would only repeat the field's name


def schema() -> dict[str, Any]:
    derived = Report.model_json_schema(mode="serialization", schema_generator=_AsWritten)
    required = [field for field in derived["required"] if field != "unusual"]  # which stored reports lack
    return {"$schema": _AsWritten.schema_dialect, **derived, "required": ["schema_version", *required]}


if __name__ == "__main__":
    write_atomically(Path(sys.argv[1]), f"{json.dumps(schema(), indent=2)}\n".encode())
