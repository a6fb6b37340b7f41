import json
import re

import letta_client
import pytest

from perdure.llm import tokens
from perdure.testing import Answer, Call, Fault
from tests.support.helpers import PROVIDERS, eventually, finished, kinds, of_kind, prose, results, said

SMALL = {"context_window_limit": 4000, "window": 4000}
OVERFLOW = Fault(400, "Too long.", "context_length_exceeded")


def conversation(turns, size=5):
    return [
        {"role": role, "content": prose(size, f"{role} {n}.")} for n in range(turns) for role in ("user", "assistant")
    ]


def numbered_summaries():
    numbers = iter(range(1, 1000))
    return lambda _: f"Summary number {next(numbers)}."


def transcript(request):
    return [json.loads(line) for line in request.last.text.splitlines() if line.startswith("{")]


def with_a_long_past(make_agent, *steps, **fields):
    """An agent, and a call that returns as large a result as its window allows."""
    agent = make_agent(*steps, initial_message_sequence=[{"role": "user", "content": prose(5000)}], **fields)
    return agent, Call("conversation_search", {"message_id": agent.history()[1].id})


@pytest.mark.parametrize("agent_type", ["letta_v1_agent", "memgpt_agent", "memgpt_v2_agent"])
def test_a_default_agent_s_instructions_and_tools_take_under_a_thousand_tokens(make_agent, agent_type):
    agent = make_agent(Call("send_message", {"message": "Hi"}), agent_type=agent_type, memory_blocks=[])
    agent.send()
    request = agent.requests[0]
    assert tokens.count(request.system + json.dumps(request.body["tools"])) < 1000


def test_the_context_route_gives_the_text_and_tokens_of_what_is_sent(make_agent):
    agent = make_agent(initial_message_sequence=conversation(8, 200), **SMALL)
    agent.send("The last word")
    context, request = agent.context(), agent.requests[0]
    sections = ["system_prompt", "core_memory", "external_memory_summary", "summary_memory"]
    assert "\n\n".join(context[name] for name in sections) == request.system
    assert [message["content"] for message in context["messages"]] == [*(turn.text for turn in request.turns), "OK."]
    assert context["functions_definitions"] == request.body["tools"]
    assert context["num_tokens_core_memory"] == tokens.count(context["core_memory"])
    counts = [count for name, count in context.items() if name.startswith("num_tokens_")]
    assert sum(counts) == context["context_window_size_current"] < context["context_window_size_max"] == 4000
    assert (context["num_recall_memory"], context["num_archival_memory"]) == (19, 0)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_long_conversation_in_a_small_window_is_summarized_recursively(make_agent, letta, provider):
    agent = make_agent(
        provider=provider, summary=numbered_summaries(), otherwise=Answer("OK.", reasoning="Hm."), **SMALL
    )
    for n in range(14):
        agent.send(prose(400, f"Topic {n}."))
    first, second, *_ = agent.summary_requests
    assert "Topic 0." in first.text
    assert "Summary number 1." in second.text
    assert "Topic 0." not in second.text + agent.requests[-1].text
    assert f"Summary number {len(agent.summary_requests)}." in agent.requests[-1].system
    assert len(said(agent.history(), "user")) == 14
    assert {step.status for step in letta.steps.list(agent_id=agent.id)} == {"success"}
    everything = "".join(request.text for request in [*agent.summary_requests, agent.requests[-1]])
    assert [everything.count(f"Topic {n}.") for n in range(14)] == [1] * 14


def test_truncation_calls_no_model_and_leaves_messages_in_recall(make_agent):
    agent = make_agent(
        initial_message_sequence=conversation(10, 200), compaction_settings={"summarize": False}, **SMALL
    )
    agent.script.add(Call("conversation_search", {"query": "user 0", "limit": 1}))
    (result,) = results(agent.send())
    assert "user 0." not in agent.requests[0].text
    assert "user 0." in result.tool_return
    assert (agent.summary_requests, agent.context()["summary_memory"]) == ([], None)


def test_asked_to_evict_fifteen_percent_about_that_much_goes(make_agent, letta):
    agent = make_agent(
        initial_message_sequence=conversation(50), summary="The gist.", compaction_settings={"warn": False}
    )
    answer = letta.agents.messages.compact(agent.id, compaction_settings={"sliding_window_percentage": 0.15})
    assert (answer.summary, answer.num_messages_before, answer.num_messages_after) == ("The gist.", 101, 86)
    assert len(transcript(agent.summary_requests[0])) == 16
    assert kinds(agent.history())[-1] == "summary"
    assert agent.runs() == []


def test_mode_all_evicts_everything_but_the_live_turn(make_agent):
    agent = make_agent(initial_message_sequence=conversation(10, 200), compaction_settings={"mode": "all"}, **SMALL)
    response = agent.send("The live turn", include_compaction_messages=True)
    assert kinds(response.messages)[-2:] == ["summary", "assistant"]
    assert [turn.text.splitlines()[-1] for turn in agent.requests[0].turns] == ["The live turn"]


def test_compaction_settings_choose_the_model_the_prompt_and_the_length(make_agent, model, letta):
    summarizer = model.script(provider="anthropic", summary="x" * 500)
    settings = {"model": summarizer.handle, "prompt": "Summarize in Latin.", "clip_chars": 100, "mode": "all"}
    agent = make_agent(initial_message_sequence=conversation(3), compaction_settings=settings)
    assert letta.agents.messages.compact(agent.id).summary == "x" * 100
    assert summarizer.requests[0].system.startswith("Summarize in Latin.")
    assert agent.state.compaction_settings.model == summarizer.handle


def test_more_than_the_summarizer_can_read_is_summarized_in_passes(make_agent):
    agent = make_agent(initial_message_sequence=conversation(30, 200), summary=numbered_summaries(), **SMALL)
    agent.send()
    read = [entry["text"].split(".")[0] for request in agent.summary_requests for entry in transcript(request)]
    assert len(agent.summary_requests) > 3
    assert read == [message["content"].split(".")[0] for message in conversation(30)][: len(read)]
    assert len(read) + len(agent.requests[0].turns) == 61


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_cut_never_separates_parallel_calls_from_their_results(make_agent, provider):
    agent, read = with_a_long_past(make_agent, provider=provider, **SMALL)
    agent.script.add(*[Answer(calls=[read, read])] * 3, "Done.")
    assert said(agent.send("The question").messages) == ["Done."]
    assert all("The question" in request.text for request in agent.requests)
    entries = [transcript(request) for request in agent.summary_requests]
    assert any(entry["role"] == "tool" for batch in entries for entry in batch)
    for batch in entries:
        calls = sum(entry["text"].count("conversation_search({") for entry in batch if entry["role"] == "assistant")
        assert calls == sum(entry["role"] == "tool" for entry in batch)


def test_a_prompt_that_fits_but_not_with_its_output_is_compacted_once(make_agent):
    agent = make_agent(Answer(prose(500), prompt_tokens=3700), initial_message_sequence=conversation(4, 200), **SMALL)
    agent.send()
    assert agent.summary_requests == []
    agent.send()
    agent.send()
    assert len(agent.summary_requests) == 1


def test_the_provider_s_count_corrects_ours(make_agent):
    def twice_ours(request):
        return Answer("OK.", prompt_tokens=2 * tokens.count(request.text + json.dumps(request.body["tools"])))

    agent = make_agent(otherwise=twice_ours, context_window_limit=8000, window=4000)
    for _ in range(12):
        agent.send(prose(400))
    assert agent.summary_requests
    assert len(agent.requests) == len(agent.runs())


def test_huge_results_in_a_small_window_shrink_to_stubs_that_can_be_paged(make_agent):
    agent, read = with_a_long_past(make_agent, **SMALL)
    agent.script.add(Answer(calls=[read] * 8), "Done.")
    whole = results(agent.send())[0].tool_return
    stubs = [turn.text for turn in agent.requests[1].turns if turn.role == "tool"]
    assert len(stubs) == 8
    assert len(agent.summary_requests) <= 1
    message_id, offset = re.search(r'message_id="(.+?)", offset=(\d+)', stubs[0]).groups()
    agent.script.add(Call("conversation_search", {"message_id": message_id, "offset": offset}))
    assert results(agent.send())[0].tool_return.startswith(whole[int(offset) :][:500])


def test_a_message_twice_the_size_of_the_window_is_stored_whole_shown_clipped_and_answered(make_agent):
    text = " ".join(f"item{n}" for n in range(3000)) + " Which is last?"
    assert tokens.count(text) > 8000

    def read_on(request):
        found = re.search(r"offset=(\d+)", request.last.text)
        pointer = re.search(r'message_id="(.+?)"', request.text)
        return Call("conversation_search", {"message_id": pointer[1], "offset": found[1]}) if found else "Read it all."

    agent = make_agent(otherwise=read_on, compaction_settings={"summarize": False, "warn": False}, **SMALL)
    response = agent.send(text)
    shown = agent.requests[0].last.text
    assert shown.endswith("Which is last?")
    pages = [result.tool_return.rpartition("\n[")[0] for result in results(response)]
    assert shown.split("\n")[1] + "".join(pages) == text == said(agent.history(), "user")[0]
    assert said(response.messages) == ["Read it all."]


def test_a_huge_reply_and_huge_arguments_do_not_wedge_the_agent(make_agent):
    agent = make_agent(
        Answer(prose(9000), [Call("conversation_search", {"query": '"\\' * 9000})]), prose(9000), **SMALL
    )
    assert said(agent.send().messages)[-1] == prose(9000)
    assert said(agent.send().messages) == ["OK."]


@pytest.mark.parametrize("answer", ["", Answer("The us", cut_off=True), Call("memory_insert"), Fault(400)], ids=str)
def test_what_no_model_will_summarize_is_quoted_and_said_to_be_missing(make_agent, letta, answer):
    agent = make_agent(initial_message_sequence=conversation(2), summary="The old summary.", **SMALL)
    letta.agents.messages.compact(agent.id)
    agent.script.summary = answer
    while len(agent.summary_requests) == 1:
        assert said(agent.send(prose(700, "Lately") + " Never ship on Fridays.").messages) == ["OK."]
    assert len(agent.summary_requests) - 1 == (1 if answer == Fault(400) else 3)
    for kept in ("The old summary.", "could not be summarized", "Lately", "Never ship on Fridays."):
        assert kept in agent.requests[-1].system


def test_a_summarizer_s_outage_is_waited_out_and_the_run_says_so(make_agent, letta):
    agent = make_agent(initial_message_sequence=conversation(8, 200), summary=Fault(503, "Down."), **SMALL)
    run = agent.enqueue()
    eventually(lambda: len(agent.summary_requests) > 3)
    assert "Down." in letta.runs.retrieve(run.id).metadata["waiting"]["message"]
    agent.script.summary = "The gist."
    assert finished(letta, run).status == "completed"
    assert "The gist." in agent.requests[0].system
    assert "could not be summarized" not in agent.summary_requests[-1].text + agent.requests[0].system


def test_the_fallback_stands_in_for_a_summarizer_that_is_down_and_for_it_alone(make_agent, model):
    down, spare = model.script(summary=Fault(503)), model.script(summary="The spare's gist.")
    fields = {"compaction_settings": {"model": down.handle}, "extra_body": {"fallback_model": spare.handle}}
    agent = make_agent(initial_message_sequence=conversation(8, 200), **fields, **SMALL)
    assert said(agent.send().messages) == ["OK."]
    assert "The spare's gist." in agent.requests[0].system
    assert all(request.is_summary for request in spare.requests)


@pytest.mark.parametrize("answer", [Fault(401), ""], ids=str)
def test_the_agent_s_own_model_takes_over_from_a_summarizer_that_fails_for_good(make_agent, model, answer):
    settings = {"model": model.script(summary=answer).handle}
    agent = make_agent(initial_message_sequence=conversation(8, 200), compaction_settings=settings, **SMALL)
    agent.send()
    assert "A summary." in agent.requests[0].system


def test_a_summarizer_with_less_room_than_it_claimed_reads_everything_in_smaller_batches(make_agent, model, letta):
    small = model.script(window=2000)
    settings = {"model": small.handle, "mode": "all", "warn": False}
    agent = make_agent(initial_message_sequence=conversation(8, 200), compaction_settings=settings)
    letta.agents.messages.compact(agent.id)
    assert sum(len(transcript(request)) for request in small.requests) == 16
    assert agent.summary_requests == []


def test_nothing_is_evicted_for_want_of_credit_or_by_a_request_that_cannot_be_summarized(make_agent, letta):
    agent = make_agent(initial_message_sequence=conversation(8, 200), summary=Fault(402), **SMALL)
    assert finished(letta, agent.enqueue()).stop_reason == "insufficient_credits"
    agent.script.summary = ""
    with pytest.raises(letta_client.APIStatusError, match="stay in view"):
        letta.agents.messages.compact(agent.id, compaction_settings={"warn": False})
    agent.script.summary = "The gist."
    agent.send()
    assert "user 0." in agent.summary_requests[-1].text


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_overflow_error_is_a_reason_to_compact(make_agent, provider):
    agent = make_agent(initial_message_sequence=conversation(10, 200), provider=provider, window=3000)
    assert said(agent.send().messages) == ["OK."]


def test_with_nothing_left_to_evict_an_overflow_clips_harder(make_agent):
    agent = make_agent(window=1500)
    assert said(agent.send(prose(5000)).messages) == ["OK."]
    assert "clipped" in agent.requests[0].last.text
    agent.send(prose(200, "Whole"))
    assert "clipped" not in agent.requests[-1].last.text


def test_clipping_harder_is_bounded(make_agent):
    agent = make_agent(otherwise=OVERFLOW)
    with pytest.raises(letta_client.BadRequestError, match="did not help"):
        agent.send(prose(9000))
    sizes = [len(request.last.text) for request in agent.requests]
    assert sizes == sorted(set(sizes), reverse=True)
    assert 2 < len(sizes) <= 6
    agent.script.otherwise = "Fine."
    assert said(agent.send().messages) == ["Fine."]


def test_blocks_that_alone_exceed_the_window_end_the_run_at_once_with_the_sizes(make_agent, letta):
    agent = make_agent(memory_blocks=[{"label": "human", "value": prose(5000)}], **SMALL)
    with pytest.raises(letta_client.BadRequestError, match=r"blocks \(50\d\d tokens\).* window of 4000"):
        agent.send()
    assert (agent.requests, agent.runs()[0].stop_reason) == ([], "context_window_overflow_in_system_prompt")
    letta.agents.blocks.update("human", agent_id=agent.id, value="Short")
    assert said(agent.send().messages) == ["OK."]


def test_output_is_clamped_to_the_room_that_is_left(make_agent):
    agent = make_agent(model_settings={"max_output_tokens": 3900}, **SMALL)
    agent.send(prose(500))
    request = agent.requests[0]
    assert 2500 < request.body["max_tokens"] <= 4000 - tokens.count(request.text + json.dumps(request.body["tools"]))
    assert agent.summary_requests == []


def test_reset_empties_the_window_and_keeps_memory_and_recall(make_agent, letta):
    agent = make_agent(initial_message_sequence=conversation(3), compaction_settings={"warn": False})
    letta.agents.messages.compact(agent.id)
    assert len(letta.agents.messages.reset(agent.id).message_ids) == 1
    agent.send()
    assert (len(agent.requests[0].turns), "A summary." in agent.requests[0].system) == (1, False)
    assert "Name: Ada" in agent.requests[0].system
    assert len(of_kind(agent.history(), "user")) == 4


def test_with_autoclear_only_memory_carries_over(make_agent):
    agent = make_agent(
        Call("memory_insert", {"label": "human", "new_string": "Likes tea"}), message_buffer_autoclear=True
    )
    agent.send("First")
    agent.send("Second")
    assert [len(request.turns) for request in agent.requests] == [1, 3, 1]
    assert "Likes tea" in agent.requests[2].system


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_initial_sequence_may_begin_with_the_assistant_and_input_may_end_with_it(make_agent, letta, provider):
    opening = [{"role": "assistant", "content": "Welcome!"}, {"role": "system", "content": "A VIP."}]
    agent = make_agent(initial_message_sequence=opening, provider=provider)
    letta.agents.messages.create(
        agent.id, messages=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    )
    assert re.search(r"Welcome!.*<system_notice.*A VIP\..*Hi.*So", agent.requests[0].text, re.DOTALL)
