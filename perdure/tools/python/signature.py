"""Reads a Python tool's name and schema from its source, without running any of it."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import docstring_parser

from perdure.domain.base import Json
from perdure.domain.errors import Invalid
from perdure.domain.text import clean_json, clean_text
from perdure.domain.tools.tools import ToolSchema

MAX_SOURCE_CHARS = 500_000
PROVIDED = ("agent_state", "agent_id")  # Perdure fills these in, so the model never sees them.

Function = ast.FunctionDef | ast.AsyncFunctionDef
_MAX_TYPE_PARTS = 2_000
_SIMPLE = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "None": "null"}
_SIMPLE |= dict.fromkeys(("dict", "Dict", "Mapping"), "object")
_SIMPLE |= dict.fromkeys(("list", "List", "Sequence", "Iterable", "set", "Set", "tuple", "Tuple"), "array")
_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}
_FORMATS = {"date": "date", "datetime": "date-time", "UUID": "uuid"}
_CONVERTED = {"set", "Set", "tuple", "Tuple", "date", "datetime", "UUID"}


@dataclass(frozen=True)
class Entry:
    """How to call a tool."""

    function: str
    parameters: tuple[str, ...]
    converts: bool  # Some argument must be built from its JSON, by pydantic.


@lru_cache(maxsize=256)
def entry_of(source: str, name: str | None = None) -> Entry:
    module, function = _parse(source, name)
    rich = {*_classes(module), *_CONVERTED}
    own = [argument for argument in _arguments(function) if argument.arg not in PROVIDED and argument.annotation]
    converts = any(_name(node) in rich for argument in own for node in ast.walk(argument))
    converts |= any(_name(node) == "Field" for node in ast.walk(function.args))
    return Entry(function.name, tuple(argument.arg for argument in _arguments(function)), converts)


def description_of(source: str, name: str | None = None) -> str:
    return clean_text(
        (docstring_parser.parse(ast.get_docstring(_parse(source, name)[1]) or "").description or "").strip()
    )


def schema_of(source: str, name: str | None = None, given_description: str | None = None) -> ToolSchema:
    module, function = _parse(source, name)
    if not (description := given_description or description_of(source, name)):
        raise Invalid(f"The function {function.name} needs a docstring that tells the model what it does.")
    if function.args.posonlyargs:
        raise Invalid(f"The function {function.name} cannot have positional-only parameters.")
    described = {p.arg_name: p.description for p in docstring_parser.parse(ast.get_docstring(function) or "").params}
    types, signature = _Types(_classes(module)), function.args
    positional = dict(zip(reversed(signature.args), reversed(signature.defaults), strict=False))
    defaults = positional | dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
    properties, required = {}, []
    for argument in _arguments(function):
        if argument.arg in PROVIDED:
            continue
        if argument.annotation is None:
            raise Invalid(f"The parameter `{argument.arg}` of {function.name} needs a type annotation.")
        field = _Field.of(argument.arg, argument.annotation, defaults.get(argument))
        properties[field.name] = (
            types.schema(argument.annotation) | _described(described.get(argument.arg)) | field.schema
        )
        if field.required:
            required.append(field.name)
    parameters = {"type": "object", "properties": properties, "required": required}
    return ToolSchema(name=function.name, description=description, parameters=clean_json(parameters))


def _parse(source: str, name: str | None) -> tuple[ast.Module, Function]:
    """The tool is the function with that name, or else the last one."""
    try:
        module = ast.parse(source, "<tool>")
    except SyntaxError as error:
        raise Invalid(f"The source does not parse: {error.msg} (line {error.lineno}).") from None
    except (ValueError, RecursionError, MemoryError):
        raise Invalid(
            "The source does not parse: it is nested too deeply, or has a literal that is too large."
        ) from None
    functions = [node for node in module.body if isinstance(node, Function)]
    if not functions:
        raise Invalid("The source defines no function at its top level.")
    return module, next((function for function in reversed(functions) if function.name == name), functions[-1])


def _arguments(function: Function) -> list[ast.arg]:
    return [*function.args.args, *function.args.kwonlyargs]


def _classes(module: ast.Module) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in module.body if isinstance(node, ast.ClassDef)}


def _name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _described(description: object) -> Json:
    return {"description": description.strip()} if isinstance(description, str) and description else {}


def _enum(nodes: list[ast.expr]) -> Json:
    try:
        values = [ast.literal_eval(node) for node in nodes]
    except (ValueError, TypeError):
        return {}
    kinds = {_SIMPLE.get(type(value).__name__) if isinstance(value, str | int | float) else None for value in values}
    return {} if None in kinds or not values else {**({"type": kinds.pop()} if len(kinds) == 1 else {}), "enum": values}


def _given_to_fields(nodes: Iterable[ast.expr | None]) -> Json:
    """The arguments of those that are pydantic's `Field(...)`. One that is no literal is None."""
    given: Json = {}
    for node in nodes:
        if isinstance(node, ast.Call) and _name(node.func) == "Field":
            given |= {keyword.arg or "": _literal(keyword.value) for keyword in node.keywords}
            if node.args:
                given["default"] = _literal(node.args[0])
    return given


def _literal(node: ast.expr) -> object:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _constraints(given: Json) -> Json:
    bounds = {bound: given[key] for key, bound in _BOUNDS.items() if isinstance(given.get(key), int | float)}
    return bounds | _described(given.get("description"))


@dataclass(frozen=True)
class _Field:
    """What its default and any `Field(...)` say about a parameter or an attribute."""

    name: str
    required: bool
    schema: Json

    @classmethod
    def of(cls, name: str, annotation: ast.expr, default: ast.expr | None) -> "_Field":
        notes: list[ast.expr] = []
        if isinstance(annotation, ast.Subscript) and _name(annotation.value) == "Annotated":
            notes = getattr(annotation.slice, "elts", [])
        given = _given_to_fields([*notes, default])
        if default and not (isinstance(default, ast.Call) and _name(default.func) == "Field"):
            given["default"] = None
        alias = given.get("alias")
        required = given.get("default", ...) is ... and "default_factory" not in given
        return cls(alias if isinstance(alias, str) else name, required, _constraints(given))


class _Types:
    """Annotations as JSON Schema. One that it does not know allows any value."""

    def __init__(self, classes: dict[str, ast.ClassDef]) -> None:
        self._classes = classes
        self._open: list[str] = []
        self._parts = 0

    def schema(self, node: ast.expr, depth: int = 0) -> Json:
        self._parts += 1
        if self._parts > _MAX_TYPE_PARTS or depth > 20:
            raise Invalid("The annotations are too large or too deeply nested to describe. Send a `json_schema`.")
        match node:
            case ast.Constant(value=None):
                return {"type": "null"}
            case ast.Constant(value=str(quoted)):
                try:
                    return self.schema(ast.parse(quoted, mode="eval").body, depth + 1)
                except (SyntaxError, ValueError):
                    return {}
            case ast.BinOp(op=ast.BitOr()):
                return self._union([node.left, node.right], depth)
            case ast.Subscript():
                inner = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
                return self._generic(_name(node.value), inner, depth) if inner else {}
        if (name := _name(node) or "") in self._classes:
            return self._class(self._classes[name], depth)
        if name in _FORMATS:
            return {"type": "string", "format": _FORMATS[name]}
        simple: dict[str, Any] = {"type": _SIMPLE[name]} if name in _SIMPLE else {}
        return {**simple, "items": {}} if simple.get("type") == "array" else simple

    def _generic(self, name: str | None, inner: list[ast.expr], depth: int) -> Json:
        match name, _SIMPLE.get(name or ""):
            case "Literal", _:
                return _enum(inner)
            case "Optional", _:
                return self._union([inner[0], ast.Constant(None)], depth)
            case "Union", _:
                return self._union(inner, depth)
            case "Annotated", _:
                schema = self.schema(inner[0], depth + 1) | _described(getattr(inner[-1], "value", None))
                return schema | _constraints(_given_to_fields(inner[1:]))
            case _, "array":
                return {"type": "array", "items": self.schema(inner[0], depth + 1) if len(inner) == 1 else {}}
            case _, "object":
                return {"type": "object", "additionalProperties": self.schema(inner[-1], depth + 1)}
        return {}

    def _union(self, nodes: list[ast.expr], depth: int) -> Json:
        schemas = [self.schema(node, depth + 1) for node in nodes]
        return (
            {"anyOf": [option for schema in schemas for option in schema.get("anyOf", [schema])]}
            if all(schemas)
            else {}
        )

    def _class(self, node: ast.ClassDef, depth: int) -> Json:
        if any((_name(base) or "").endswith("Enum") for base in node.bases):
            return _enum([member.value for member in node.body if isinstance(member, ast.Assign)])
        if node.name in self._open:
            return {"type": "object"}
        self._open.append(node.name)
        parents = [self.schema(base, depth + 1) for base in node.bases]
        properties = {name: field for parent in parents for name, field in parent.get("properties", {}).items()}
        required = [name for parent in parents for name in parent.get("required", [])]
        for member in node.body:
            if isinstance(member, ast.AnnAssign) and (name := _name(member.target)):
                field = _Field.of(name, member.annotation, member.value)
                properties[field.name] = self.schema(member.annotation, depth + 1) | field.schema
                if field.required:
                    required.append(field.name)
        self._open.pop()
        return {"type": "object", "properties": properties, "required": list(dict.fromkeys(required))}
