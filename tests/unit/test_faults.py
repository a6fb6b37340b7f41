"""Errors as providers and their users have reported them. `test_recordings.py` has those that were recorded."""

import pytest

from perdure.llm.faults import BadKey, FaultKind, classify

OVERFLOWS = [
    "The number of tokens to keep from the initial prompt is greater than the context length.",  # LM Studio
    "Trying to keep the first 9000 tokens when context the overflows.",
    "Please reduce the length of the messages or completion.",  # Groq
    "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",  # xAI
    "Invalid request: Your request exceeded model token limit: 262144",  # Kimi
    "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575).",  # Gemini
    "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",  # Mistral
    "the input length exceeds the context length",  # Ollama
    "Input is too long for requested model.",  # Bedrock
]
UPSTREAM = '{"error": {"message": "prompt is too long: 210000 tokens"}}'


@pytest.mark.parametrize("said", OVERFLOWS)
def test_each_provider_s_words_for_an_overflow_are_known(said):
    assert classify({"error": said}, 400).kind is FaultKind.OVERFLOW


def test_an_operator_can_add_words_for_an_overflow():
    assert [classify("Zu lang", 400, None, words).kind for words in (None, "zu l")] == [
        FaultKind.UNCLEAR,
        FaultKind.OVERFLOW,
    ]


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": "Request too large for this model on tokens per min."}, FaultKind.OVERFLOW),
        (400, {"message": "Provider returned error", "metadata": {"raw": UPSTREAM}}, FaultKind.OVERFLOW),
        (500, {"message": "image input is not supported"}, FaultKind.REJECTED),
        (404, {"message": "No endpoints found that support image input"}, FaultKind.REJECTED),
        (400, {"message": "Invalid image.", "param": "input[2].content"}, FaultKind.REJECTED),
        (400, {"message": "messages.0.content.1.image.source.base64: image exceeds 5 MB"}, FaultKind.REJECTED),
        (403, {"message": "This model requires moderation. Your input was flagged."}, FaultKind.REJECTED),
        (400, {"message": "Unsupported parameter.", "param": "temperature"}, FaultKind.MISCONFIGURED),
        (400, {"message": "max_tokens: 99999 > 64000, which is the maximum allowed"}, FaultKind.MISCONFIGURED),
        (400, "registry.ollama.ai/library/gemma3:latest does not support tools", FaultKind.MISCONFIGURED),
        (500, "model requires more system memory (9 GiB) than is available (4 GiB)", FaultKind.MISCONFIGURED),
        (500, 'template: :3:14: executing "" at <.Foo>: cannot evaluate field', FaultKind.MISCONFIGURED),
        (500, {"message": "Error: Jinja Exception: Unknown role", "code": 500}, FaultKind.MISCONFIGURED),
        (500, "error parsing tool call: raw='{', err=unexpected end of JSON input", FaultKind.USELESS_REPLY),
        (500, "llama runner process has terminated", FaultKind.PASSING),
        (503, {"message": "Loading model"}, FaultKind.PASSING),
        (None, {"type": "throttlingException", "message": "Too many tokens, please wait."}, FaultKind.PASSING),
        (429, {"message": "Your account is suspended", "type": "exceeded_current_quota_error"}, FaultKind.QUOTA),
        (400, {"message": "You have reached your specified API usage limits."}, FaultKind.QUOTA),
        (400, {"message": "Something is off."}, FaultKind.UNCLEAR),
        (400, {"message": "messages.2.content: this block is not supported"}, FaultKind.UNCLEAR),
    ],
)
def test_faults_are_sorted_by_who_can_mend_them_and_not_by_status_alone(status, error, kind):
    assert classify({"error": error}, status).kind is kind


@pytest.mark.parametrize(
    "body",
    [
        [{"error": {"code": 400, "message": "API key not valid. Please pass a valid API key."}}],
        {"code": "Client specified an invalid argument", "error": "Incorrect API key provided: xa***."},
        {"error": {"message": "The anthropic-workspace-id header is required for this key."}},
    ],
)
def test_a_400_about_the_key_is_about_the_key(body):
    assert isinstance(classify(body, 400), BadKey)


def test_a_validation_error_names_its_field_and_does_not_quote_the_input():
    detail = [{"loc": ["body", "stream_options"], "msg": "Extra inputs are not permitted", "input": "private"}]
    fault = classify({"object": "error", "message": {"detail": detail}}, 422)
    assert (fault.remedy, "private" in str(fault)) == ({"stream_options": False}, False)
