"""Templates: named series of immutable definitions of an agent, and which version each agent is on."""

from datetime import datetime

from pydantic import Field

from perdure.domain.agents import FOLLOWED, Agent, SleeptimePace
from perdure.domain.base import Json, Record, now
from perdure.domain.ids import digest
from perdure.domain.memory.blocks import Block
from perdure.domain.models.models import Model
from perdure.domain.runs.messages import Message

TEMPLATE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$"


class Definition(Record):
    """All that an agent is made from."""

    agent: Agent  # With no id, and with no name unless all are to have the same.
    tools: list[str] = Field(default_factory=list)  # Names, besides the base tools.
    base_tools: bool = True
    blocks: list[Block] = Field(default_factory=list)  # Each agent gets copies.
    block_ids: list[str] = Field(default_factory=list)  # These are shared.
    folder_ids: list[str] = Field(default_factory=list)
    skill_ids: list[str] = Field(default_factory=list)
    sleeptime: SleeptimePace | None = None
    sleeptime_model: Model | None = None
    opening: list[Message] = Field(default_factory=list)

    def applied_to(self, agent: Agent) -> Agent:
        """The agent with this definition's fields, except those that it overrides."""
        return _following(agent, {name: getattr(self.agent, name) for name in FOLLOWED})

    def applied_to_helper(self, helper: Agent, served: Agent) -> Agent:
        return _following(helper, self.applied_to(served).for_helper(self.sleeptime_model))


def _following(agent: Agent, fields: Json) -> Agent:
    return agent.but(**{name: value for name, value in fields.items() if not agent.has_own(name)})


class Version(Record):
    """One version of a template."""

    number: int
    source: Json  # As it was applied: a body of POST /v1/agents/.
    definition: Definition
    created_at: datetime = Field(default_factory=now)


class Template(Record):
    """A template, and how its versions are dealt out."""

    tenant_id: str
    name: str
    version: int  # What its agents are on, but for the canary's share.
    canary: int | None = None
    share: float = 0
    latest: int
    earlier: list[int] = Field(default_factory=list)  # The versions that all agents had before this one, in order.
    changed_at: datetime = Field(default_factory=now)  # When `version` or `canary` last did.

    def version_for(self, agent_id: str) -> int:
        """Each agent has a fixed place between 0 and 1, so raising the share only adds agents."""
        place = int(digest("canary", agent_id)[:8], 16) / 16**8
        return self.canary if self.canary and place < self.share else self.version

    def rolled_out(self, number: int, share: float) -> "Template":
        """With that version on that share of the agents, in place of any canary."""
        whole = share >= 1 or number == self.version
        version, canary = (number, None) if whole else (self.version, number)
        earlier = (
            self.earlier[: self.earlier.index(version)] if version in self.earlier else [*self.earlier, self.version]
        )
        changed_at = self.changed_at if (version, canary) == (self.version, self.canary) else now()
        return self.but(
            version=version,
            canary=canary,
            share=0 if whole else share,
            latest=max(self.latest, number),
            earlier=self.earlier if version == self.version else earlier,
            changed_at=changed_at,
        )
