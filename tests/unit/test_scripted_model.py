"""The scripted model stands in for providers, so it is held to their SDKs' own types."""

import gzip
from hashlib import sha256
from importlib.resources import files

import anthropic
import openai
import pytest

from perdure.llm import tokens
from perdure.testing import Answer, Call

ANSWER = Answer("Some text.", [Call("memory_insert", {"label": "human", "new_string": "x"})], reasoning="A thought.")
HELLO = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
CALL = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "t", "input": {}}]}
RESULT = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "r"}]}
FORGED = {"role": "assistant", "content": [{"type": "thinking", "thinking": "x", "signature": "s"}, *HELLO["content"]]}


def ask_anthropic(model, handle, messages, **more):
    client = anthropic.Anthropic(base_url=model.url, api_key="k", _strict_response_validation=True)
    with client.messages.stream(
        model=handle.partition("/")[2], max_tokens=99, system=HELLO["content"], messages=messages, **more
    ) as stream:
        return stream.get_final_message()


def test_its_streams_are_valid_for_the_official_sdks(model):
    handle = model.script(otherwise=ANSWER).handle
    assert [block.type for block in ask_anthropic(model, handle, [HELLO]).content] == ["thinking", "text", "tool_use"]
    client = openai.OpenAI(base_url=f"{model.url}/v1", api_key="k", _strict_response_validation=True)
    asked = {"model": handle.partition("/")[2], "stream": True}
    hello = {"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}
    assert (
        list(client.responses.create(**asked, instructions="", input=[hello]))[-1].response.output_text == ANSWER.text
    )
    chunks = client.chat.completions.create(**asked, messages=[{"role": "system", "content": ""}, HELLO])
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == ANSWER.text


@pytest.mark.parametrize(
    ("messages", "more", "complaint"),
    [
        ([HELLO, CALL, HELLO], {}, "no results"),
        ([HELLO, RESULT], {}, "no such call"),
        ([HELLO, CALL, RESULT, CALL, RESULT], {}, "repeated"),
        ([HELLO, FORGED, HELLO], {}, "signature"),
        ([HELLO, {"role": "assistant", "content": []}, HELLO], {}, "empty"),
        ([HELLO], {"tool_choice": {"type": "any"}}, "forced"),
    ],
)
def test_it_refuses_what_providers_refuse(model, messages, more, complaint):
    with pytest.raises(anthropic.BadRequestError, match=complaint):
        ask_anthropic(model, model.script().handle, messages, **more)


def test_the_shipped_vocabulary_and_word_pattern_are_tiktoken_s(monkeypatch):
    from tiktoken_ext import openai_public

    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda _, expected_hash: expected_hash)
    theirs = openai_public.o200k_base()
    shipped = gzip.decompress(files("perdure.llm").joinpath("data/o200k_base.tiktoken.gz").read_bytes())
    assert (sha256(shipped).hexdigest(), tokens.encoding()._pat_str) == (theirs["mergeable_ranks"], theirs["pat_str"])
    assert tokens.count("hello world <|endoftext|>") == 9
