"""The tags that give a prompt its structure, and the escaping that keeps other text from forging them."""

import re
from html import escape as escape_attribute

_TAGS = (
    "core_memory|memory_block|current_facts|files|folder|open_file|"
    + "external_memory|conversation_summary|system_notice|agent_message|transcript|sent"
)
# Only our own tags are escaped, so that code and HTML in a message reach the model unchanged.
_FORGED = re.compile(rf"<(?=\s*+/?\s*+(?:{_TAGS})\b)", re.IGNORECASE)
_ESCAPED = re.compile(rf"&lt;(?=\s*+/?\s*+(?:{_TAGS})\b)", re.IGNORECASE)


def escape(text: str) -> str:
    return _FORGED.sub("&lt;", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub("<", text)


def element(tag: str, text: str, **attributes: str | None) -> str:
    return f"<{tag}{_attributes(attributes)}>\n{escape(text)}\n</{tag}>"


def empty_element(tag: str, **attributes: str | None) -> str:
    return f"<{tag}{_attributes(attributes)}/>"


def _attributes(attributes: dict[str, str | None]) -> str:
    quoted = {
        name: escape_attribute(value, quote=False).replace('"', "&quot;") for name, value in attributes.items() if value
    }
    return "".join(f' {name}="{value}"' for name, value in quoted.items())
