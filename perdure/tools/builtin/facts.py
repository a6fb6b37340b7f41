"""The tools for facts with a lifespan."""

from datetime import datetime, time
from zoneinfo import ZoneInfo

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from perdure.domain.agents import AgentType
from perdure.domain.base import now
from perdure.domain.dates import parse_moment
from perdure.domain.errors import Invalid
from perdure.domain.memory.facts import FactClaim, Term, Value
from perdure.domain.runs.messages import Message, Role
from perdure.domain.text import canonical
from perdure.domain.tools.tools import Occasion, Trait
from perdure.llm import tokens
from perdure.memory import facts
from perdure.store.runs import conversations, messages
from perdure.tools.builtin.base import Edit, EditScope, Lookup, LookupScope
from perdure.tools.builtin.result_pages import MAX_RESULTS, NOTE_TOKENS, Offset
from perdure.tools.results import Result

_IF_REPLACED = "If something has taken its place, record that now with fact_assert."
_IF_OUTDATED = "If any of those is no longer true, end it with fact_retract, or call again with `replaces`."
_OTHERS_SHOWN = 5


async def _source(scope: EditScope, value: str) -> tuple[str | None, datetime]:
    """The message that a fact comes from, and the time that it speaks of unless the model names another."""
    if not scope.run:
        return None, now()
    said = [
        m
        for m in await messages.of_run(scope.conn, scope.run.chain[0])
        if m.role in (Role.USER, Role.SYSTEM, Role.AGENT)
    ]
    if transcript := [cited for message in said for cited in message.cites]:
        said = await messages.with_ids(scope.conn, transcript)

    def likelihood(message: Message) -> tuple[bool, bool, int]:
        return canonical(value) in canonical(message.spoken), message.role is not Role.ASSISTANT, message.position

    if not (source := max(said, key=likelihood, default=None)):
        return None, now()
    # A sleep-time agent reads late, and must not override what has been learned since. Its calls' order decides.
    return source.id, max(message.created_at for message in said) if transcript else now()


def _moment(written: str, zone: str, said_at: datetime) -> datetime:
    """The day on which it was said means that moment, since its midnight would lose to what was said earlier."""
    if written.strip().lower() in ("today", said_at.astimezone(ZoneInfo(zone)).date().isoformat()):
        return said_at
    return parse_moment(written, zone) or said_at


async def _note_as_seen(scope: EditScope, version: int) -> None:
    """The prompt keeps its old list for this run, and the model reads the change in its result."""
    if conversation := scope.conversation:
        up_to_date = conversation.seen_blocks.get(facts.STAMP) == version - 1
        seen = conversation.seen_blocks | ({facts.STAMP: version} if up_to_date else {})
        await conversations.change(scope.conn, conversation, seen_blocks=seen, outdated=True)


class FactAssert(Edit):
    """Record a new or changed fact, such as (Rui, plays, chess). Other objects of that subject and predicate stay true,
    unless this one `replaces` them. Reuse the wording of the facts that you have.
    """

    name = "fact_assert"
    traits = (Trait.WRITES_MEMORY, Trait.SAVES, Trait.QUOTES_MEMORY)
    default_for = (AgentType.SLEEPTIME,)
    occasion = Occasion(
        when="A fact is new, or has changed",
        examples={
            "Rui also plays go.": {"subject": "Rui", "predicate": "plays", "object": "go", "replaces": False},
            "Rui's dentist is now Dr Melo.": {
                "subject": "Rui",
                "predicate": "dentist",
                "object": "Dr Melo",
                "replaces": True,
            },
        },
    )
    advanced_arguments = ("valid_from",)
    subject: Term
    predicate: Term
    object: Value
    valid_from: str = Field("", description="YYYY-MM-DD, if it did not begin just now.")
    replaces: bool = Field(
        False, description="True if the earlier objects are no longer true, as after a move or a correction."
    )
    many: SkipJsonSchema[bool] = False  # A run that began before an upgrade still offers it. It is the default now.

    async def apply(self, scope: EditScope) -> Result:
        zone, (message_id, said_at) = scope.agent.timezone, await _source(scope, self.object)
        begins = _moment(self.valid_from, zone, said_at)
        claim = FactClaim(
            subject=self.subject,
            predicate=self.predicate,
            object=self.object,
            valid_from=begins,
            message_id=message_id,
            replaces=self.replaces,
        )
        change = await facts.record(scope.conn, scope.agent.memory_id, claim)
        await _note_as_seen(scope, change.version)
        verdict = "Recorded" if change.is_new else "Already known"
        verdict += (
            " as past, since a later value is known" if change.fact.valid_to and change.fact.valid_to <= now() else ""
        )
        lines = [
            f"{verdict}: {facts.line(change.fact, zone)}",
            *(f"Closed: {facts.line(f, zone)}" for f in change.closed),
        ]
        others = await facts.alongside(scope.conn, scope.agent.memory_id, change.fact, _OTHERS_SHOWN)
        if others:
            lines += [*(f"Still true: {facts.line(fact, zone)}" for fact in others), _IF_OUTDATED]
        return Result("\n".join(lines), cites=[fact.id for fact in (change.fact, *change.closed, *others)])


class FactRetract(Edit):
    """End a fact that is no longer true. To put another in its place, use fact_assert with `replaces`."""

    name = "fact_retract"
    traits = (Trait.WRITES_MEMORY, Trait.QUOTES_MEMORY)
    default_for = (AgentType.SLEEPTIME,)
    advanced_arguments = ("valid_to",)
    subject: Term
    predicate: Term
    object: str = Field("", description="Leave out to end all of the predicate's objects.")
    valid_to: str = Field("", description="YYYY-MM-DD, if it did not end just now.")

    async def apply(self, scope: EditScope) -> Result:
        owner, zone = scope.agent.memory_id, scope.agent.timezone
        current = await facts.unended(scope.conn, owner, self.subject, self.predicate)
        if not (ending := [fact for fact in current if canonical(self.object) in ("", canonical(fact.object))]):
            raise Invalid("No such fact holds now. Use its exact words, which fact_search shows.")
        message_id, said_at = await _source(scope, self.object)
        closed = []
        for fact in ending:
            change = await facts.retract(
                scope.conn, owner, fact, _moment(self.valid_to, zone, said_at), message_id, said_at
            )
            await _note_as_seen(scope, change.version)
            closed.append(change.fact)
        lines = [*(f"Closed: {facts.line(fact, zone)}" for fact in closed), _IF_REPLACED]
        return Result("\n".join(lines), cites=[fact.id for fact in closed])


class FactSearch(Lookup):
    """Search facts by their words: those that hold now, or on a date, or all that ever did."""

    name = "fact_search"
    default_for = (AgentType.SLEEPTIME,)
    advanced_arguments = ("as_of", "history", "offset")
    query: str = ""
    as_of: str = Field("", description="YYYY-MM-DD")
    history: bool = Field(False, description="Include facts that are no longer true.")
    offset: Offset = Field(0, description="Results to skip.")

    async def find(self, scope: LookupScope) -> Result:
        zone = scope.agent.timezone
        as_of = parse_moment(self.as_of, zone, time.max) or (None if self.history else now())
        async with scope.database.connection() as conn:
            found = await facts.search(conn, scope.agent.memory_id, self.query, as_of, MAX_RESULTS + 1, self.offset)
        every = [facts.line(fact, zone) for fact in found[:MAX_RESULTS]]
        lines = tokens.whole_lines(every, scope.result_tokens - NOTE_TOKENS) or every[:1]
        more = [f"More results: offset={self.offset + len(lines)}."] if len(found) > len(lines) else []
        return Result(
            "\n".join([*lines, *more]) or "Nothing was found.", cites=[fact.id for fact in found[: len(lines)]]
        )
