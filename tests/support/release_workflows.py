"""A user's workflows, to be given to agents as tools."""

import asyncio
from dataclasses import dataclass

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from perdure.starter import tool


@dataclass
class Release:
    version: str
    seconds: float = 0


@workflow.defn
class RollOut:
    """Rolls a version out."""

    @workflow.run
    async def run(self, release: Release) -> dict:
        if release.version == "bad":
            raise ApplicationError("The canary is unwell.")
        await workflow.sleep(release.seconds)
        return {"live": release.version, "for": workflow.memo_value("perdure")["context"]}


class Signalled:
    def __init__(self):
        self.told = None

    @workflow.signal
    def tell(self, text: str):
        self.told = text

    async def until_told(self):
        await workflow.wait_condition(lambda: self.told is not None)
        return self.told


@workflow.defn
class Soak(Signalled):
    """Ends when it is told to."""

    @workflow.run
    async def run(self, service: str, region: str = "eu") -> str:
        return f"{service} {region} {await self.until_told()}"


@tool(background=True)
@workflow.defn
class Batch(Signalled):
    """Ends when it is told to."""

    @workflow.run
    async def run(self) -> str:
        return await self.until_told()


@tool(timeout_seconds=1)
@workflow.defn
class Endless:
    """Never ends."""

    @workflow.run
    async def run(self) -> None:
        await asyncio.Event().wait()
