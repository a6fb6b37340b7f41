"""Checks JSON Schemas, and values against them. The server runs these through `schema_checks`, which bounds them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.models import ResponseFormat
from perdure.domain.text import parse_json

PATTERN_SECONDS = 0.2
_PASSIVE_KEYWORDS = ("title", "description", "definitions", "examples", "then", "else", "minContains", "maxContains")
_OPENING = re.compile(r"[{\[]")
_MEANT_AS_JSON = re.compile(r"""\{|\[\s*["'{\[]""")
_FENCED = re.compile(r"\A```\w*\n(.*)\n```\Z", re.DOTALL)


def check_schemas(schemas: Mapping[str, Json]) -> None:
    for name, schema in schemas.items():
        try:
            validator_for(schema, Draft202012Validator).check_schema(schema)
        except (SchemaError, TypeError, AttributeError) as error:
            cause = str(getattr(error, "message", error))[:300]
            raise Invalid(f"`{name}` is not a valid JSON Schema: {cause}") from None


def object_schema(schema: Json, name: str) -> Json:
    """A tool's parameters, in the form that every provider takes. Whether they are a valid schema is not checked."""
    if schema.get("type", "object") != "object":
        raise Invalid(f"`{name}` must describe an object.")
    return {**schema, "type": "object", "properties": schema.get("properties") or {}}


def unknown_keywords(schema: Json) -> set[str]:
    """Those of a valid schema, and of its properties, that neither check nor describe anything."""
    own = [schema, *(each for each in schema.get("properties", {}).values() if isinstance(each, dict))]
    known = {*validator_for(schema, Draft202012Validator).VALIDATORS, *_PASSIVE_KEYWORDS}
    return {name for each in own for name in each if name not in known and not name.startswith("$")}


def may_fit(values: Sequence[Any], schema: Json) -> bool:
    try:
        return any(map(_validator(schema).is_valid, values))
    except (TimeoutError, Unresolvable, RecursionError, re.error, regex.error):
        return True


def _validator(schema: Json) -> Any:
    # An empty registry: a `$ref` to a URL must not make the server fetch it.
    return _with_timed_patterns(validator_for(schema, Draft202012Validator))(schema, registry=Registry())


def schema_violation(value: Any, schema: Json) -> str | None:
    try:
        error = best_match(_validator(schema).iter_errors(value))
    except TimeoutError:
        return "a text took too long to check against its `pattern`"
    except (Unresolvable, RecursionError):
        return "the schema has a $ref that cannot be resolved"
    except (re.error, regex.error) as unusable:
        return f"the schema has a pattern that cannot be used: {unusable}"
    return f"{error.json_path}: {error.message[:300]}" if error else None


@cache
def _with_timed_patterns(validator: type[Validator]) -> Any:
    """A schema's author chooses the pattern and a model the text, and `re` can take hours over the two."""

    def pattern(_: Validator, expression: str, text: object, __: object) -> Iterator[ValidationError]:
        if isinstance(text, str) and not regex.search(expression, text, timeout=PATTERN_SECONDS):
            yield ValidationError(f"{text!r} does not match {expression!r}")

    return extend(validator, {"pattern": pattern})  # type: ignore[no-untyped-call]


def unwrapped(text: str, wanted: ResponseFormat) -> tuple[str, str | None]:
    """The JSON in a reply, without a code fence or words around it, and how it fails the format, if it does."""
    schema = wanted.json_schema or {"type": "object"}
    try:
        return text, schema_violation(parse_json(text), schema)
    except ValueError as error:
        not_json = f"it is not JSON ({error})"
    found = list(dict.fromkeys(_values_in(text, arrays=schema.get("type") != "object")))
    if len(found) > 1:
        return text, "it holds more than one JSON value"
    for answer in found or _FENCED.findall(text.strip()):
        with suppress(ValueError):
            return answer, schema_violation(parse_json(answer), schema)
    return text, not_json


def _values_in(text: str, *, arrays: bool) -> list[str]:
    """The outermost objects and arrays. None if one is broken, since a part of it must not pass for the whole."""
    found, decoder, end = [], json.JSONDecoder(), 0
    while opening := _OPENING.search(text, end):
        try:
            _, end = decoder.raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            if _MEANT_AS_JSON.match(text, opening.start()):
                return []
            end = opening.end()
        else:
            if arrays or _MEANT_AS_JSON.match(text, opening.start()):  # Not a footnote's [1].
                found.append(text[opening.start() : end])
    return found
