"""A run's limit on steps, and the warning of its last."""

import pytest

from perdure.testing import Call
from tests.support.helpers import finished, said
from tests.support.services import Caller, signal


def works_until_warned(report):
    def reply(request):
        if "last step" in request.last.text:
            return report
        return Call("memory_insert", {"label": "human", "new_string": f"Line {len(request.turns)}"})

    return reply


@pytest.mark.parametrize(("report", "reason"), [("**Unfinished:** two of five.", "max_steps"), ("Done.", "end_turn")])
def test_the_model_is_warned_of_its_last_step_and_its_report_says_how_the_run_ends(make_agent, report, reason):
    agent = make_agent(otherwise=works_until_warned(report), extra_body={"max_steps": 3})
    response = agent.send()
    assert (said(response.messages), response.stop_reason.stop_reason, len(agent.requests)) == ([report], reason, 3)


def test_a_message_s_limit_wins_over_its_agent_s_and_that_over_its_template_s(model, letta, http, server):
    script, caller = model.script(otherwise=works_until_warned("Unfinished: some.")), Caller(server)
    fields = {"model": script.handle, "max_steps": 4, "memory_blocks": [{"label": "human", "value": ""}]}
    http.put("/templates/few-steps", json={"agent": fields}).raise_for_status()
    agent = letta.agents.create(extra_body={"template": "few-steps"})
    assert letta.agents.messages.create(agent.id, input="Go.").usage.step_count == 4
    assert http.patch(f"/agents/{agent.id}", json={"max_steps": 3}).json()["overrides"] == ["max_steps"]
    assert finished(letta, letta.agents.messages.create_async(agent.id, input="Go.")).stop_reason == "max_steps"
    signal(server, agent, "message", {"text": "Go.", "max_steps": 2, "reply_to": caller.address})
    (reply,) = caller.await_replies(1)
    assert (reply["status"], reply["text"], len(script.requests)) == ("failed", "Unfinished: some.", 4 + 3 + 2)


def test_a_report_on_unfinished_work_need_not_fit_the_response_format(make_agent):
    agent = make_agent(otherwise=works_until_warned("Unfinished: some."), response_format={"type": "json_object"})
    assert agent.send(max_steps=2).stop_reason.stop_reason == "max_steps"
