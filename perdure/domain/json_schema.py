"""Checks JSON Schemas, and values against them. The server runs these through `schema_checks`, which bounds them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import regex
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.models.models import ResponseFormat
from perdure.domain.text import parse_json

PATTERN_SECONDS = 0.2
_PASSIVE_KEYWORDS = ("title", "description", "definitions", "examples", "then", "else", "minContains", "maxContains")
_OPENING = re.compile(r"[{\[]")
_MEANT_AS_JSON = re.compile(r"""\{|\[\s*["'{\[]""")
_FENCED = re.compile(r"\A```\w*\n(.*)\n```\Z", re.DOTALL)
# Keywords that hold schemas, where checking less inside can only let more through. `not` and `if` are otherwise.
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTING = ("items", "prefixItems", "additionalProperties", "propertyNames", "allOf", "anyOf", "oneOf", "then", "else")

_FORMATS = FormatChecker(formats=())


@_FORMATS.checks("regex", raises=(regex.error, OverflowError))
def _is_pattern(expression: object) -> bool:
    """Schemas are written for JavaScript's patterns. `regex` has their `\\p{L}` and named groups, and `re` has not."""
    return not isinstance(expression, str) or bool(regex.compile(expression))


def check_schemas(schemas: Mapping[str, Json]) -> None:
    for name, schema in schemas.items():
        try:
            draft: Any = validator_for(schema, Draft202012Validator)  # Its stub lacks `format_checker`.
            draft.check_schema(schema, format_checker=_FORMATS)
        except (SchemaError, TypeError, AttributeError) as error:
            cause = str(getattr(error, "message", error))[:300]
            raise Invalid(f"`{name}` is not a valid JSON Schema: {cause}") from None


def checkable(schema: Json) -> Json:
    """A schema less each keyword that is malformed or cannot be checked here. It refuses no more than was meant."""
    if not isinstance(schema.get("$schema", ""), str):
        schema = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    draft = validator_for(schema, Draft202012Validator)
    meta = draft(draft.META_SCHEMA, format_checker=_FORMATS)
    is_sound = meta.is_valid(schema)
    resolver = Registry().resolver_with_root(DRAFT202012.create_resource(schema))

    def can_check(keyword: str, value: Any) -> bool:
        if not (is_sound or meta.is_valid({keyword: value})):
            return False
        try:
            return keyword != "$ref" or bool(resolver.lookup(value))
        except (Unresolvable, ValueError, TypeError, AttributeError):
            return False

    def pruned(node: Any) -> Any:
        if not isinstance(node, dict):
            return node if isinstance(node, bool) else {}
        kept: Json = {}
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                value = {name: pruned(each) for name, each in value.items()}
            elif keyword in _NESTING:
                value = [*map(pruned, value)] if isinstance(value, list) else pruned(value)
            if can_check(keyword, value):
                kept[keyword] = value
        if "oneOf" in kept and kept["oneOf"] != node["oneOf"]:  # Its options may overlap now.
            kept.setdefault("anyOf", kept.pop("oneOf"))
        if "patternProperties" in node and "patternProperties" not in kept:
            kept.pop("additionalProperties", None)
            kept.pop("unevaluatedProperties", None)
        return kept

    return dict(pruned(schema))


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
    validator = _with_timed_patterns(validator_for(schema, Draft202012Validator))
    # A `$ref` to a root that names its draft would go back to that draft's own validator.
    root = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    return validator(root, registry=Registry())  # Empty: a `$ref` to a URL must not make the server fetch it.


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
        if isinstance(text, str) and not _matches(expression, text):
            yield ValidationError(f"{text!r} does not match {expression!r}")

    def pattern_properties(own: Any, patterns: Json, value: object, _: object) -> Iterator[ValidationError]:
        for name, each in value.items() if isinstance(value, dict) else ():
            for expression, schema in patterns.items():
                if _matches(expression, name):
                    yield from own.descend(each, schema, path=name, schema_path=expression)

    def for_other_properties(keyword: str) -> Callable[..., Any]:
        """The draft's own check, with the names that patterns match spelt out for it."""

        def check(own: Any, others: Any, value: object, schema: Json) -> Any:
            if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
                matched = {name: True for name in value if any(_matches(each, name) for each in patterns)}
                schema = {name: each for name, each in schema.items() if name != "patternProperties"}
                schema["properties"] = matched | schema.get("properties", {})
            return validator.VALIDATORS[keyword](own, others, value, schema)

        return check

    checks: dict[str, Callable[..., Any]] = {"pattern": pattern, "patternProperties": pattern_properties}
    for keyword in validator.VALIDATORS.keys() & {"additionalProperties", "unevaluatedProperties"}:
        checks[keyword] = for_other_properties(keyword)
    return extend(validator, checks)  # type: ignore[no-untyped-call]


def _matches(expression: str, text: str) -> bool:
    return bool(regex.search(expression, text, timeout=PATTERN_SECONDS))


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
