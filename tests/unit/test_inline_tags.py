import pytest

from perdure.domain.runs.messages import Reasoning, Text
from perdure.llm.draft import Draft
from perdure.llm.inline_tags import TagReader

CALL = '{"name": "save", "arguments": {"text": "a </tool_call> b"}}'
SAVED = ("save", {"text": "a </tool_call> b"})
CASES = {
    "<think>\nHm.\n</think>\n\nHi.": [("thought", "Hm.\n"), "Hi."],
    "<think>\n\n</think>\nHi.": ["Hi."],
    "Opened by the template.\n</think>\n\nHi.": [("thought", "Opened by the template."), "Hi."],
    f"Saving.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}": ["Saving.\n", SAVED, SAVED],
    '<tool_call>{"name": "save", "arguments": {"text": </tool_call>': [("save", None)],
    "<tool_call>\n<function=save>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>": [("save", {"n": 3})],
}
JUST_TEXT = [
    "1 < 2, and <thing> is a tag.",
    "Models write <think>like this</think> and <tool_call> too.",
    f"It looks like this:\n```\n<tool_call>{CALL}</tool_call>\n</think>\n```",
    f"Write `<tool_call>{CALL}</tool_call>`.",
    '{"name": "Ada", "arguments": {}}',
    "<thi",
]


def read(text, size, calls=True):
    draft = Draft(reader=TagReader(calls=calls), complete=True)
    for at in range(0, len(text), size):
        draft.write_content(text[at : at + size])
    draft.finish()
    return [
        part.text
        if isinstance(part, Text)
        else ("thought", part.text)
        if isinstance(part, Reasoning)
        else (part.name, None if part.unparsed else part.parsed())
        for part in draft.parts()
    ]


@pytest.mark.parametrize(("text", "parts"), [*CASES.items(), *((text, [text]) for text in JUST_TEXT)])
def test_a_text_is_read_the_same_however_it_is_split(text, parts):
    for size in (1, 2, 3, 7, 1000):
        assert read(text, size) == parts


def test_without_tools_nothing_is_a_call():
    assert read(text := f"<tool_call>{CALL}</tool_call>", 5, calls=False) == [text]
