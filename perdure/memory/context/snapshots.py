"""Builds the part of a prompt that stays the same from one request to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perdure.domain.agents import Agent, AgentType
from perdure.domain.base import Json, now
from perdure.domain.ids import digest, new_id
from perdure.domain.memory.blocks import Block
from perdure.domain.memory.passages import ArchiveKind
from perdure.domain.memory.skills import SKILL_OPEN, SKILL_WRITE
from perdure.domain.models.models import Model
from perdure.domain.models.profiles import Profile
from perdure.domain.models.prompts import Section, Snapshot
from perdure.domain.paging import Page
from perdure.domain.rules.rules import RuleType
from perdure.domain.runs.conversations import Conversation
from perdure.domain.runs.requesters import Audience, caller_digest
from perdure.domain.runs.runs import RunOptions
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import REQUEST_HEARTBEAT, SEND_MESSAGE, PinnedTool, Tool, ToolSchema, Trait
from perdure.llm import tokens
from perdure.llm.providers import Providers
from perdure.llm.schemas import adapted
from perdure.memory import archival, archives, blocks, facts, recall
from perdure.memory.context import markup, memory_versions, open_files, prompt_texts, skill_list
from perdure.memory.context.instructions import about_memory, less_about_memory
from perdure.memory.context.rendering import RENDERER
from perdure.memory.skills import store as skills
from perdure.store.agents import tools
from perdure.store.db.database import Connection
from perdure.store.runs import messages
from perdure.store.runs.run_lifecycle import LockedRun

LEAST_ROOM = 400  # Tokens of conversation, without which a turn is not worth starting.
FACT_TOKENS = 2_000
_FACTS_FRAME_TOKENS = 25
_SUMMARY_TAG_TOKENS = 12
_TOOL_FRAME_TOKENS = 10
_AMPLE_CHARS = 3_000  # A block with this much room left does not show its size, which would only distract.
_MOST_LABELS = 30  # More would cost each block tool more tokens than naming them is worth.
_MEMORY_PLACEHOLDER = "{CORE_MEMORY}"  # Letta puts the blocks there. Ours always follow the instructions.


@dataclass(frozen=True)
class Setup:
    """An agent's configuration, as one run overrides it."""

    agent: Agent
    tools: list[PinnedTool]
    options: RunOptions
    profile: Profile
    caller: str = caller_digest(None, Audience.INTERNAL)
    run_ids: Sequence[str] = ()

    @classmethod
    def of(cls, agent: Agent, tools: list[PinnedTool], options: RunOptions, providers: Providers) -> "Setup":
        return cls(agent, tools, options, providers.profile(agent.id, options.model or agent.model))

    @classmethod
    def of_run(cls, locked: LockedRun, providers: Providers) -> "Setup":
        """A run's setup, with its pinned tools, and the fallback model while that stands in."""
        options, stand_in = locked.run.options, locked.plan.stand_in
        setup = cls.of(locked.agent, locked.plan.tools, options.but(model=stand_in) if stand_in else options, providers)
        return replace(setup, caller=locked.run.caller, run_ids=locked.run_ids)

    @property
    def model(self) -> Model:
        return self.options.model or self.agent.model

    @property
    def context_window(self) -> int:
        return self.agent.context_window_limit or self.model.window

    def basis(self, conversation: Conversation, stamped: Sequence[memory_versions.MemoryVersion]) -> str:
        """A hash of all that forces a new snapshot when it changes. Blocks' values do not."""
        agent = self.agent
        configured = (
            agent.type,
            agent.instructions,
            agent.memory_instructions,
            agent.rules,
            agent.response_format,
            agent.timezone,
            agent.max_open_files,
            agent.open_file_chars,
        )
        attached = [(stamp.id, stamp.restricted) for stamp in stamped]
        instructions = (self.options.instructions, self.options.client_instructions, self.options.include_memory)
        run = (self.model, self.context_window, instructions, self.tools, self.options.client_tools)
        return digest(RENDERER, self.profile, configured, attached, run, conversation.window, conversation.summary_id)


def wanted_output(model: Model) -> int:
    return model.settings.max_output_tokens or (16_384 if model.provider in ("openai", "anthropic") else 8_192)


def prompt_limit(model: Model, context_window: int) -> int:
    """The rest of the window is kept for the reply."""
    return context_window - min(wanted_output(model), context_window // 5)


def section(text: str) -> Section:
    return Section(text=text, tokens=tokens.count(text))


async def build(conn: Connection, setup: Setup, conversation: Conversation, basis: str) -> Snapshot:
    agent = setup.agent
    versions = {
        stamp.id: stamp.version for stamp in await memory_versions.of_agent(conn, agent)
    }  # First, so that none is too new.
    attached = await blocks.of_agent(conn, agent.id)
    own_tools = await tools.pinned(conn, setup.tools)
    schemas = [_schema(tool, setup, attached) for tool in [*own_tools, *setup.options.client_tools]]
    snapshot = Snapshot(
        id=new_id("snapshot"),
        basis=basis,
        model=setup.model,
        profile=setup.profile,
        context_window=setup.context_window,
        # A MemGPT-style agent speaks through a tool, which a provider's output format does not reach.
        response_format=None if agent.type.heartbeats else agent.response_format,
        timezone=agent.timezone,
        tools=schemas,
        tool_tokens=sum(tokens.count(to_json_text(schema.model_dump())) + _TOOL_FRAME_TOKENS for schema in schemas),
        instructions=section(_instructions(setup, own_tools)),
        block_versions=versions | {block.id: block.version for block in attached},
        summary_id=conversation.summary_id,
        window=conversation.window,
        built_at=conversation.next_position,
    )
    if setup.options.include_memory:
        external = await _external_memory(conn, agent, conversation)
        snapshot = snapshot.but(core_memory=section(core_memory(attached)), external_memory=section(external))
        if setup.profile.guided_calls and agent.type is not AgentType.SLEEPTIME:
            snapshot = snapshot.but(
                occasions=section(prompt_texts.occasions(own_tools, can_reply=not agent.type.heartbeats))
            )
        if memory_versions.SKILLS in versions and any(tool.name in (SKILL_OPEN, SKILL_WRITE) for tool in own_tools):
            listed = skill_list.section(await skills.of_agent(conn, agent), _spare(snapshot, 8))
            snapshot = snapshot.but(skills=section(listed))
        if versions[facts.STAMP]:
            snapshot = await _with_facts(conn, agent, snapshot)
        if any(stamp.startswith(ArchiveKind.FOLDER.id_prefix) for stamp in versions) and (
            budget := _spare(snapshot, 3)
        ):
            snapshot = snapshot.but(files=section(await open_files.section(conn, agent, budget)))
    room = prompt_limit(setup.model, setup.context_window) - snapshot.fixed_tokens
    snapshot = snapshot.but(room=room, clip_tokens=max(room, LEAST_ROOM) * 2 // 5)
    if conversation.summary_id and setup.options.include_memory:
        summary = fit_summary(await messages.summary_of(conn, conversation), snapshot)
        snapshot = snapshot.but(summary=section(markup.element("conversation_summary", summary)))
    return snapshot


def _spare(snapshot: Snapshot, part: int) -> int:
    """A part of what is left, for a section that must never squeeze out the conversation."""
    left = prompt_limit(snapshot.model, snapshot.context_window) - snapshot.fixed_tokens
    return max(min(left // part, left - LEAST_ROOM * 2), 0)


async def _with_facts(conn: Connection, agent: Agent, snapshot: Snapshot) -> Snapshot:
    """The latest that were learned, as many as fit."""
    latest = await facts.page_of(conn, agent.memory_id, now(), Page(FACT_TOKENS // 10, ascending=False))
    budget = min(FACT_TOKENS, _spare(snapshot, 8)) - _FACTS_FRAME_TOKENS
    lines = tokens.whole_lines([facts.line(fact, agent.timezone) for fact in latest], budget)
    shown = sorted(zip(lines, latest, strict=False), key=lambda pair: pair[0].casefold())
    more = [prompt_texts.MORE_FACTS] if len(shown) < len(latest) else []
    text = markup.element("current_facts", "\n".join([*(line for line, _ in shown), *more])) if latest else ""
    return snapshot.but(
        facts=section(text),
        fact_ids=[fact.id for _, fact in shown],
        expires_at=await facts.next_change(conn, agent.memory_id),
    )


def fit_summary(summary: str, snapshot: Snapshot) -> str:
    return tokens.head(summary, max(snapshot.summary_room, LEAST_ROOM // 5) - _SUMMARY_TAG_TOKENS)


def core_memory(attached: Sequence[Block]) -> str:
    shown = [
        markup.element(
            "memory_block",
            block.value,
            label=block.label,
            description=block.description,
            chars=f"{len(block.value)}/{block.limit}" if block.limit - len(block.value) < _AMPLE_CHARS else None,
            read_only="true" if block.read_only else None,
        )
        for block in attached
    ]
    return "\n".join(["<core_memory>", *shown, "</core_memory>"])


def _instructions(setup: Setup, own_tools: Sequence[Tool]) -> str:
    agent, options = setup.agent, setup.options
    own = (options.instructions or agent.instructions).replace(_MEMORY_PLACEHOLDER, "")
    if not options.include_memory:
        return own
    parts = [own, about_memory(agent, own, own_tools), _how_to_answer(agent), options.client_instructions]
    return "\n\n".join(filter(None, parts))


def _how_to_answer(agent: Agent) -> str:
    protocol = prompt_texts.HEARTBEAT_PROTOCOL if agent.type.heartbeats else ""
    shape = prompt_texts.format_instructions(agent.response_format) if agent.response_format else ""
    return "\n\n".join(filter(None, [protocol, shape]))


def own_instructions(agent: Agent, snapshot: Snapshot) -> str:
    """The agent's instructions as a past snapshot had them, less what Perdure adds."""
    text = snapshot.instructions.text
    if added := _how_to_answer(agent):
        text = text.replace(prompt_texts.FIRST_HEARTBEAT_PROTOCOL, prompt_texts.HEARTBEAT_PROTOCOL)
        text = text.removesuffix(added).removesuffix("\n\n")
    return less_about_memory(text)


async def _external_memory(conn: Connection, agent: Agent, conversation: Conversation) -> str:
    evicted = (
        conversation.window.start
        - 1
        - len(conversation.window.before_start)
        + await recall.imported_count(conn, agent.id)
    )
    passages, tags = await archival.overview(conn, await archives.ids_of_agent(conn, agent))
    lines = [f"Messages out of view, in recall: {evicted}", f"Passages in archival memory: {passages}"]
    return markup.element("external_memory", "\n".join(lines + ([f"Their tags: {to_json_text(tags)}"] if tags else [])))


def _built_in_parameters(tool: Tool, profile: Profile, attached: Sequence[Block]) -> Json:
    """Names the labels that exist, and for a small model leaves out the arguments that it is better without."""
    properties, required = dict(tool.parameters["properties"]), tool.parameters["required"]
    labels = [block.label for block in attached if not block.read_only]
    if Trait.EDITS_BLOCKS in tool.traits and "label" in properties and 0 < len(labels) <= _MOST_LABELS:
        properties["label"] = {**properties["label"], "enum": labels}
    if profile.guided_calls and tool.advanced_arguments:
        properties = {name: schema for name, schema in properties.items() if name not in tool.advanced_arguments}
        required = required or [*properties]
    return {**tool.parameters, "properties": properties, "required": required}


def _schema(tool: ToolSchema, setup: Setup, attached: Sequence[Block]) -> ToolSchema:
    """A tool as the model is shown it."""
    agent, profile, thought = setup.agent, setup.profile, setup.profile.thought_argument
    built_in = isinstance(tool, Tool) and tool.kind.built_in and _built_in_parameters(tool, profile, attached)
    parameters = built_in or adapted(tool.parameters, profile)
    if agent.type.heartbeats:
        ends_turn = tool.name == SEND_MESSAGE or any(
            r.type is RuleType.EXIT and r.tool_name == tool.name for r in agent.rules
        )
        heartbeat = {} if ends_turn else {REQUEST_HEARTBEAT: {"type": "boolean"}}
        # The thought comes first, so that the model reasons before it commits to the other arguments.
        properties = {thought: {"type": "string"}, **parameters.get("properties", {}), **heartbeat}
        required = list(dict.fromkeys([thought, *parameters.get("required", []), *heartbeat]))
        parameters = {**parameters, "properties": properties, "required": required}
    return ToolSchema(name=tool.name, description=tool.description, parameters=parameters)
