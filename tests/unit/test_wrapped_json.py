"""What counts as a model's JSON answer."""

import pytest

from perdure.domain.json_schema import unwrapped
from perdure.domain.models.models import ResponseFormat

ANSWER = '{"a": {"b": "} ```"}}'


@pytest.mark.parametrize(
    "text",
    [
        "%s",
        "```json\n%s\n```",
        "```JSON\r\n%s\r\n```\r\n",
        "\ufeff%s",
        "Sure! Here it is: %s. Anything else?",
        "As noted [1] [see above]:\n<answer>%s</answer>",
        f"%s\nThat is: {ANSWER}",
    ],
)
def test_one_value_is_taken_out_of_its_wrapping(text):
    assert unwrapped(text % ANSWER, ResponseFormat()) == (ANSWER, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('Either {"a": 1} or {"a": 2}', "more than one"),
        ('{"outer": {"a": 1}, "cut off', "not JSON"),
        ('Here: [{"a": 1}, {"a": 1}]', "not of type 'object'"),
        ("{'a': 1}", "not JSON"),
        ('Here: {"a": NaN}', "not JSON"),
        ("No.", "not JSON"),
    ],
)
def test_what_is_ambiguous_or_broken_is_not_guessed_at(text, cause):
    assert cause in unwrapped(text, ResponseFormat())[1]


@pytest.mark.parametrize(("kind", "value"), [("array", "[1, 2]"), ("boolean", "true")])
def test_other_roots_come_out_of_a_fence(kind, value):
    assert unwrapped(f"```json\n{value}\n```", ResponseFormat(json_schema={"type": kind})) == (value, None)
