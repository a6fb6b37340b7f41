"""Users' workflows that ask agents. A module of its own, since the sandbox imports it."""

from dataclasses import asdict
from typing import Any

from pydantic import BaseModel
from temporalio import workflow

from perdure.starter import File, answer_approval, ask_agent


class Verdict(BaseModel):
    refund: bool
    reason: str


@workflow.defn
class Ask:
    """`plan` may hold `typed`, a `file`'s text, and the `answer` to give to each call that waits."""

    @workflow.run
    async def run(self, agent: str, options: dict[str, Any], plan: dict[str, Any]) -> dict[str, Any]:
        route = {name: options[name] for name in ("endpoint",) if name in options}

        async def decide(calls):
            for call in calls:
                await answer_approval(agent, call.tool_call_id, **plan["answer"], **route)

        more = {"on_approval": decide} if "answer" in plan else {}
        more |= {"files": [File("note.txt", plan["file"].encode())]} if "file" in plan else {}
        if plan.get("typed"):
            return (await ask_agent(agent, "Well?", output=Verdict, **options, **more)).model_dump()
        return asdict(await ask_agent(agent, "Well?", **options, **more))


@workflow.defn
class Operation:
    """Calls the Nexus service with plain JSON, as a workflow in any language can."""

    @workflow.run
    async def run(self, endpoint: str, name: str, body: Any) -> Any:
        return await workflow.create_nexus_client(service="perdure", endpoint=endpoint).execute_operation(name, body)
