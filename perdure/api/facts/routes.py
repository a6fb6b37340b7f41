"""Routes that read, record, retract and erase facts."""

import re
from datetime import datetime
from typing import Annotated

from fastapi import Path, Query
from pydantic import BaseModel, Field

from perdure.api import routing
from perdure.api.dependencies import Caller
from perdure.api.shapes import MAX_PAGE, AgentId, Input, PageQuery
from perdure.domain.base import now
from perdure.domain.dates import parse_moment
from perdure.domain.errors import Invalid
from perdure.domain.ids import id_pattern
from perdure.domain.memory.facts import Declared, Fact, FactClaim, Term, Value
from perdure.memory import facts
from perdure.memory.erasure import erase
from perdure.memory.erasure.cascade import Erased
from perdure.store.runs import messages

routes = routing.router("facts")
_FACTS = "/agents/{agent_id}/facts"
FactId = Annotated[str, Path(pattern=id_pattern("fact"))]
When = Annotated[str, Field(max_length=100, description="An ISO time. A bare date is midnight in the agent's zone.")]


class FactCreate(Input):
    subject: Term
    predicate: Term
    object: Value
    valid_from: When = ""
    replaces: bool = Field(False, description="Ends the other objects that this subject and predicate have then.")
    many: bool = Field(False, description="Declares the predicate many-valued, as `PUT /predicates` does.")
    message_id: str | None = Field(None, description="The message that it comes from.")


class FactQuery(PageQuery):
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)
    as_of: When = ""
    history: bool = Field(False, description="All that ever held.")


class Retraction(Input):
    valid_to: When = ""


class Declaration(Input):
    predicate: Term
    many: bool


class FactResponse(BaseModel):
    id: str
    subject: str
    predicate: str
    object: str
    valid_from: datetime
    valid_to: datetime | None
    learned_at: datetime
    message_id: str | None

    @classmethod
    def of(cls, fact: Fact) -> "FactResponse":
        return cls(**dict(fact), learned_at=fact.created_at)


@routes.post(_FACTS)
async def assert_fact(caller: Caller, agent_id: AgentId, body: FactCreate) -> FactResponse:
    """It holds beside any other values, unless it `replaces` them or its predicate is declared single-valued."""
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        if body.message_id:
            await messages.get(conn, agent.memory_id, body.message_id)
        valid_from = parse_moment(body.valid_from, agent.timezone) or now()
        claim = FactClaim(
            **body.given("subject", "predicate", "object", "message_id"), valid_from=valid_from, replaces=body.replaces
        )
        return FactResponse.of((await facts.record(conn, agent.memory_id, claim, many=body.many)).fact)


@routes.get(_FACTS)
async def list_facts(caller: Caller, agent_id: AgentId, query: Annotated[FactQuery, Query()]) -> list[FactResponse]:
    """Those that hold now, or at `as_of`, in the order in which they were learned."""
    agent = await caller.agent(agent_id)
    if query.history and query.as_of:
        raise Invalid("Give either `as_of` or `history`.")
    # An unescaped `+` in a URL arrives as a space.
    written = re.sub(r"(?<=\d:\d\d) (?=\d\d:?\d\d$)|(?<=\.\d{3}) |(?<=\.\d{6}) ", "+", query.as_of)
    as_of = None if query.history else parse_moment(written, agent.timezone) or now()
    async with caller.database.connection() as conn:
        return [
            *map(
                FactResponse.of, await facts.page_of(conn, agent.memory_id, as_of, query.page(caller.tenant_id, "asc"))
            )
        ]


@routes.post(_FACTS + "/{fact_id}/retract")
async def retract_fact(
    caller: Caller, agent_id: AgentId, fact_id: FactId, body: Retraction | None = None
) -> FactResponse:
    """Closes it, and keeps it as history."""
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        fact, at = (
            await facts.get(conn, agent.memory_id, fact_id),
            parse_moment(body.valid_to if body else "", agent.timezone),
        )
        if at and at < fact.valid_from:
            raise Invalid("`valid_to` is before the fact's `valid_from`.")
        if fact.valid_to and fact.valid_to <= (at or now()):
            return FactResponse.of(fact)
        return FactResponse.of((await facts.retract(conn, agent.memory_id, fact, at or now())).fact)


@routes.delete(_FACTS + "/{fact_id}")
async def erase_fact(caller: Caller, agent_id: AgentId, fact_id: FactId) -> Erased:
    """For good: from its history, and from search results and stored prompts."""
    agent = await caller.agent(agent_id)
    async with caller.database.transaction() as conn:
        return await erase.erase_fact(conn, agent, fact_id)


@routes.put("/agents/{agent_id}/predicates")
async def declare_predicate(caller: Caller, agent_id: AgentId, body: Declaration) -> dict[str, list[str]]:
    """With `many: false` each value replaces the last, in the past too. Returns the predicates that are declared."""
    async with caller.database.transaction() as conn:
        agent = await caller.locked_agent(conn, agent_id)
        await facts.declare(conn, agent.memory_id, body.predicate, Declared.MANY if body.many else Declared.ONE)
        return {
            "many_valued": await facts.predicates_declared(conn, agent.memory_id, Declared.MANY),
            "single_valued": await facts.predicates_declared(conn, agent.memory_id, Declared.ONE),
        }
