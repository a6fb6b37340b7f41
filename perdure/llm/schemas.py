"""Rewrites a tool's JSON Schema into the part of that standard which a provider takes.

The result only guides the model. Arguments are checked against the original.
"""

import re
from typing import Any
from urllib.parse import unquote

from perdure.domain.base import Json
from perdure.domain.models.profiles import Profile
from perdure.domain.text import to_json_text

# References can multiply a schema's size at each level, so only so many are written out.
MAX_INLINED, MAX_INLINED_DEPTH = 300, 8

_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *_DEFINITIONS)
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLE = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_NOT_AT_ROOT = ("anyOf", "oneOf", "allOf", "not", "enum", "const", "if", "then", "else", "$ref")
_SIMPLE = ("type", "description", "enum", "properties", "required", "items", "anyOf")
_WORTH_TELLING = re.compile(r"enum|format|pattern|default|multipleOf|uniqueItems|(min|max|exclusiveM).*")
_PLAIN_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
# Unicode classes and named groups. Providers check patterns with Python's `re`, which has neither.
_JAVASCRIPT_ONLY = re.compile(r"\\[pP]\{|\(\?<\w")
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def adapted(schema: Json, profile: Profile) -> Json:
    return _Rewriter(schema, profile).root()


class _Rewriter:
    def __init__(self, original: Json, profile: Profile) -> None:
        self._original = original
        self._simple, self._plain_keys = profile.schemas == "simple", profile.schemas == "plain_keys"
        self._inlined = 0

    def root(self) -> Json:
        return {**self._node(self._one_object(self._original, ()), ("#",)), "type": "object"}

    def _one_object(self, schema: Any, inside: tuple[str, ...]) -> Json:
        """Merges the alternatives at a schema's root, which every provider wants to be a plain object."""
        schema, inside = self._resolved(schema, inside)
        merged = {name: value for name, value in schema.items() if name not in _NOT_AT_ROOT}
        merged["properties"] = dict(merged.get("properties") or {})
        for keyword in ("allOf", "anyOf", "oneOf"):
            options = [self._one_object(option, inside) for option in schema.get(keyword) or []]
            needs = [_required(option) for option in options]
            for option in options:
                _add_properties(merged["properties"], option["properties"], either=keyword != "allOf")
            always = [name for need in needs for name in need if keyword == "allOf" or all(name in n for n in needs)]
            if always:
                merged["required"] = list(dict.fromkeys([*_required(merged), *always]))
            if any(name not in always for need in needs for name in need):
                sets = " or ".join(f"({', '.join(need)})" for need in needs)
                merged = _noted(merged, f"Give one of these sets of arguments: {sets}.")
        return merged

    def _resolved(self, schema: Any, inside: tuple[str, ...]) -> tuple[Json, tuple[str, ...]]:
        """The schema with its `$ref` written out, and the references that it is then inside of."""
        if not isinstance(schema, dict):
            return {}, inside
        if not isinstance(reference := schema.get("$ref"), str):
            return schema, inside
        own = {name: value for name, value in schema.items() if name != "$ref"}
        self._inlined += 1
        if reference in inside or len(inside) > MAX_INLINED_DEPTH or self._inlined > MAX_INLINED:
            return {"type": (self._target(reference) or {}).get("type", "object"), **own}, inside
        target, inside = self._resolved(self._target(reference), (*inside, reference))
        return target | own, inside

    def _target(self, reference: str) -> Json | None:
        found: Any = self._original if reference == "#" or reference.startswith("#/") else None
        for token in unquote(reference).split("/")[1:]:
            children = {str(at): each for at, each in enumerate(found)} if isinstance(found, list) else found
            found = children.get(token.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        return found if isinstance(found, dict) else None

    def _node(self, schema: Any, inside: tuple[str, ...]) -> Json:
        reference = str(schema.get("$ref")) if isinstance(schema, dict) else ""
        if self._simple or not (re.fullmatch(r"#/(\$defs|definitions)/[^/]+", reference) and self._target(reference)):
            schema, inside = self._resolved(schema, inside)
        if self._simple and schema.get("allOf"):
            schema = self._all_of(schema, inside)
        node = _with_plain_pattern(_current_draft(schema))
        for name, value in node.items():
            if name in _BY_NAME and isinstance(value, dict) and (name == "properties" or not self._simple):
                node[name] = {key: self._node(each, inside) for key, each in value.items() if each is not False}
            elif name in _LISTS and isinstance(value, list):
                node[name] = [self._node(each, inside) for each in value]
            elif name in _SINGLE and isinstance(value, dict):
                node[name] = self._node(value, inside)
        return _simplified(node) if self._simple else _with_plain_keys(node) if self._plain_keys else node

    def _all_of(self, schema: Json, inside: tuple[str, ...]) -> Json:
        parts = [self._resolved(part, inside)[0] for part in schema["allOf"]]
        if any("properties" in part for part in parts):
            return self._one_object(schema, inside)
        return {name: value for part in (*parts, schema) for name, value in part.items() if name != "allOf"}


def _required(schema: Json) -> list[str]:
    return required if isinstance(required := schema.get("required"), list) else []


def _noted(schema: Json, note: str) -> Json:
    return {**schema, "description": f"{schema.get('description') or ''} {note}".strip()}


def _add_properties(known: Json, more: Json, *, either: bool) -> None:
    for name, schema in more.items():
        earlier = known.setdefault(name, schema)
        if earlier != schema and isinstance(earlier, dict) and isinstance(schema, dict):
            options = earlier["anyOf"] if list(earlier) == ["anyOf"] else [earlier]
            known[name] = {"anyOf": [*options, schema]} if either else earlier | schema


def _current_draft(schema: Json) -> Json:
    """A copy, with older drafts' spellings put as the 2020 draft has them."""
    node = {
        name: value
        for name, value in schema.items()
        if name not in ("$schema", "$id", "additionalItems")
        and not (isinstance(value, bool) and name in ("required", "exclusiveMinimum", "exclusiveMaximum"))
    }
    if not isinstance(items := node.get("items", {}), dict):
        del node["items"]
        node |= {"prefixItems": items} if isinstance(items, list) else {}
    types = node.get("type")
    if (types == "array" or (isinstance(types, list) and "array" in types)) and not isinstance(node.get("items"), dict):
        node["items"] = {"anyOf": node["prefixItems"]} if node.get("prefixItems") else {}  # OpenAI demands it.
    return node


def _with_plain_pattern(node: Json) -> Json:
    """Moves a pattern that providers refuse into the description."""
    if not _JAVASCRIPT_ONLY.search(pattern := str(node.get("pattern", ""))):
        return node
    return _noted({name: value for name, value in node.items() if name != "pattern"}, f"(pattern: {pattern})")


def _with_plain_keys(node: Json) -> Json:
    """Moves properties whose names Anthropic refuses into the description, where the model still reads them."""
    properties = node.get("properties") or {}
    if not (odd := {name: schema for name, schema in properties.items() if not _PLAIN_KEY.fullmatch(name)}):
        return node
    needed = [name for name in _required(node) if name in odd]
    node = _noted(node, f"It also takes {to_json_text(odd)}" + (f", and needs {', '.join(needed)}." if needed else "."))
    return {
        **{name: value for name, value in node.items() if name != "additionalProperties"},
        "properties": {name: schema for name, schema in properties.items() if name not in odd},
        "required": [name for name in _required(node) if name not in odd],
    }


def _simplified(node: Json) -> Json:
    """A node with one type or an `anyOf`, and no keyword but the commonest. Its children are simple already."""
    if "const" in node:
        node["enum"] = [node.pop("const")]
    types = node.pop("type", [])
    types = [each for each in (types if isinstance(types, list) else [types]) if each != "null"] or types
    options = [each for each in node.pop("anyOf", None) or node.get("oneOf") or [] if each.get("type") != "null"]
    if isinstance(types, list) and len(types) > 1:
        shape: Json = {name: node.pop(name) for name in ("items", "properties", "required") if name in node}
        options = options or [_simplified({"type": each, **shape}) for each in types]
    elif types and "properties" in node:
        options = []  # They only say which properties go together.
    if len(options) == 1:
        node = options[0] | node
    elif options:
        node["anyOf"] = options
    else:
        node["type"] = (types[0] if isinstance(types, list) else types) if types else _implied_type(node)
    return _with_common_keywords(node)


def _implied_type(node: Json) -> str:
    if "properties" in node or "items" in node:
        return "object" if "properties" in node else "array"
    return _TYPES.get(type((node.get("enum") or [""])[0]), "string")


def _with_common_keywords(node: Json) -> Json:
    kind, values = node.get("type"), [each for each in node.get("enum") or [] if each is not None]
    own = {
        "enum": kind == "string" and values and all(isinstance(each, str) for each in values),
        "items": kind == "array",
    }
    own |= dict.fromkeys(("properties", "required"), kind == "object")
    kept = {name: node[name] for name in node if name in _SIMPLE and own.get(name, True)}
    if "enum" in kept:
        kept["enum"] = values
    if "required" in kept:
        kept["required"] = [name for name in _required(kept) if name in kept.get("properties", ())]
    told = [name for name in node if name not in kept and _WORTH_TELLING.fullmatch(name) and node[name] is not None]
    return _noted(kept, f"({', '.join(f'{name}: {to_json_text(node[name])}' for name in told)})") if told else kept
