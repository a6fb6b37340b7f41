"""The peer's worker: `python agents_sdk_peer.py TEMPORAL_ADDRESS`. It stops when its standard input closes.

An agent of the OpenAI Agents SDK in a long-lived workflow, which keeps its messages in its own state.
"""

import asyncio
import os
import sys
from datetime import timedelta

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # With the empty list below, so that nothing is sent to OpenAI.

from agents import Agent, Runner, set_trace_processors
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.openai_agents import OpenAIAgentsPlugin
from temporalio.openai_agents.workflow import activity_as_tool
from temporalio.worker import UnsandboxedWorkflowRunner, Worker


@activity.defn
async def look_up(number: int) -> str:
    """Looks up a number."""
    return f"Found {number}."


def as_item(role, text):
    return {"role": role, "content": [{"type": "input_text", "text": text}] if role == "user" else text}


@workflow.defn(name="Peer")
class Peer:
    @workflow.init
    def __init__(self, model: str, opening: list[dict[str, str]]) -> None:
        tool = activity_as_tool(look_up, start_to_close_timeout=timedelta(seconds=10))
        self._agent = Agent(name="Peer", instructions="I am helpful. Name: Ada", model=model, tools=[tool])
        self._items = [as_item(message["role"], message["content"]) for message in opening]

    @workflow.run
    async def run(self, model: str, opening: list[dict[str, str]]) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def turn(self, text: str) -> str:
        asked = [*self._items, as_item("user", text)]
        answer = (await Runner.run(self._agent, asked, max_turns=100)).final_output
        self._items = [*asked, as_item("assistant", answer)]
        return answer


async def main():
    client = await Client.connect(sys.argv[1], plugins=[OpenAIAgentsPlugin()])
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="peer", workflows=[Peer], activities=[look_up], workflow_runner=runner):
        set_trace_processors([])
        print("Ready.", flush=True)
        await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    set_trace_processors([])
    asyncio.run(main())
