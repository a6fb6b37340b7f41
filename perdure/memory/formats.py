"""Checks replies against an agent's response format."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.models import ResponseFormat
from perdure.domain.text import parse_json


def check_schema(schema: Json, name: str) -> None:
    try:
        validator_for(schema, Draft202012Validator).check_schema(schema)
    except (SchemaError, TypeError, AttributeError) as error:
        raise Invalid(f"`{name}` is not a valid JSON Schema: {getattr(error, 'message', error)}") from None


def object_schema(schema: Json, name: str) -> Json:
    """A tool's parameters, in the form that every provider takes."""
    check_schema(schema, name)
    if schema.get("type", "object") != "object":
        raise Invalid(f"`{name}` must describe an object.")
    return {**schema, "type": "object", "properties": schema.get("properties") or {}}


def schema_violation(value: Any, schema: Json) -> str | None:
    # An empty registry: a `$ref` to a URL must not make the server fetch it.
    validator = validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(value))
    except (Unresolvable, RecursionError):
        return "the schema has a $ref that cannot be resolved"
    return f"{error.json_path}: {error.message[:300]}" if error else None


def format_violation(text: str, wanted: ResponseFormat) -> str | None:
    try:
        value = parse_json(text)
    except ValueError as error:
        return f"it is not JSON ({error})"
    return schema_violation(value, wanted.json_schema or {"type": "object"})
