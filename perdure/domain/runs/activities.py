"""The signature of each activity. Workflows call by these and `activities/` implements them, so mypy checks both.

Running workflows hold the names in their histories. Never change one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from perdure.domain.runs.calls import Call
from perdure.domain.runs.protocol import (
    AgentByKey,
    Asked,
    CallRequest,
    Claim,
    CompactRequest,
    ConversationRef,
    Ending,
    Fenced,
    NexusAsk,
    Remainder,
    Reported,
    ScriptStep,
    SignalBatch,
    StepRequest,
    StepResult,
    Taken,
)

A = TypeVar("A")
R = TypeVar("R")


@dataclass(frozen=True)
class Activity(Generic[A, R]):
    """An activity that takes an `A` and returns an `R`."""

    name: str
    takes: type[A]
    returns: type[R]
    summary: Callable[[A], str]  # For Temporal's UI. Ids and counts only, never a user's text.


def _call(request: CallRequest) -> str:
    if request.part:
        return f"Call {request.part} of the script in step {request.step + 1} of {request.run_id}"
    if request.of_verdict:
        return f"The deferred call of {request.run_id}"
    return f"Call {request.index + 1} of step {request.step + 1} of {request.run_id}"


CLAIM = Activity("claim_run", ConversationRef, Claim, lambda _: "Take the next run")
CLAIM_AND_STEP = Activity("claim_and_step", ConversationRef, Claim, lambda _: "Take the next run, and its first step")
RELEASED_CLAIM = Activity("claim", ConversationRef, Claim, lambda _: "Move to the present loop")
IS_LIVE = Activity("is_live", str, bool, lambda run_id: f"Check that {run_id} is not cancelled")
FINISH = Activity("finish", Ending, bool, lambda ending: f"End {ending.run_id}: {ending.reason}")
RESET = Activity("reset", str, bool, lambda run_id: f"Empty the window for {run_id}")
CALL_MODEL = Activity("call_model", StepRequest, StepResult, lambda step: f"Step {step.step + 1} of {step.run_id}")
COMPACT = Activity("compact", CompactRequest, bool, lambda request: f"Make room for {request.run_id}")
SETTLE_CALL = Activity("settle_call", CallRequest, Call, _call)
FENCE_CALL = Activity("fence_call", CallRequest, Fenced, _call)
RUN_TOOL = Activity("run_tool", CallRequest, Call, _call)
ASK_AGENTS = Activity("ask_agents", CallRequest, Asked, _call)
SET_ASIDE = Activity("set_aside", CallRequest, Call, _call)
COLLECT_CALL = Activity("collect_call", CallRequest, Call, _call)
RUN_SCRIPT = Activity("run_script", CallRequest, ScriptStep, _call)
REPORT_RESULT = Activity("report_result", Reported, bool, lambda reported: f"Store the result of {reported.call_key}")
POLL_TASK = Activity("poll_task", str, Remainder, lambda call_key: f"Ask an MCP server about {call_key}")
STORE_SIGNALS = Activity("store_signals", SignalBatch, bool, lambda batch: f"Signals: {len(batch.signals)}")
HAS_RECEIPT = Activity("has_receipt", str, bool, lambda _: "Check that a new process has the same database")
TAKE_ASK = Activity("take_ask", NexusAsk, Taken, lambda _: "Store the message")
CANCEL_ASK = Activity("cancel_ask", Taken, bool, lambda taken: f"Cancel {taken.run_id}")
FIND_AGENT = Activity("find_agent", AgentByKey, str, lambda _: "Find the agent with a key")
READ_FILE = Activity("read_file", str, bool, lambda file_id: f"Read {file_id}")
EMBED_FILE = Activity("embed_file", str, bool, lambda file_id: f"Embed {file_id}")
FORGET_SOME = Activity("forget_some", str, Remainder, lambda item_id: f"Go on with {item_id}")
