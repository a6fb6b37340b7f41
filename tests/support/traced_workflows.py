"""A user's workflows, for the tests of traces."""

from temporalio import workflow

from perdure.starter import ask_agent


@workflow.defn
class Ship:
    """Ships an order."""

    @workflow.run
    async def run(self, order: str) -> str:
        return f"Shipped {order}."


@workflow.defn
class Support:
    @workflow.run
    async def run(self, agent_id: str) -> str:
        return (await ask_agent(agent_id, "Help.")).text
