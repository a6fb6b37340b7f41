"""A tool's schema with most of what providers refuse, as real MCP servers and pydantic models have it."""

AWKWARD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "definitions": {
        "Item": {
            "type": "object",
            "properties": {"parts": {"type": "array", "items": {"$ref": "#/definitions/Item"}}, "sku": {"const": "A"}},
        }
    },
    "properties": {
        "item": {"allOf": [{"$ref": "#/definitions/Item"}], "description": "What to order."},
        "note": {"type": ["string", "null"], "maxLength": 80},
        "size": {"enum": [1, 2, None]},
        "point": {"type": "array", "items": [{"type": "number"}, {"type": "number"}]},
        "tags": {"type": "array"},
        "$filter": {"oneOf": [{"type": "string"}, {"type": "integer"}, {"type": "null"}]},
        "anything": True,
    },
    "anyOf": [
        {"properties": {"email": {"type": "string", "format": "email"}}, "required": ["item", "email"]},
        {"properties": {"phone": {"type": "string"}}, "required": ["item", "phone"]},
    ],
}
