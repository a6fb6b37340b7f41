"""Turns an agent file into a bundle, noting whatever must change on the way."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from pydantic import ValidationError

from perdure.api.agent_files import extensions, letta_messages, models
from perdure.api.agent_files.format import (
    AgentFile,
    StoredAgent,
    StoredArchive,
    StoredBlock,
    StoredFile,
    StoredSource,
    as_far_as_valid,
    some,
)
from perdure.api.agents.shapes import AgentUpdate
from perdure.api.archives.shapes import FolderUpdate
from perdure.api.blocks.shapes import MAX_BLOCK_LIMIT, BlockFields
from perdure.api.dependencies import Scope
from perdure.api.rules.shapes import ToolRule
from perdure.api.server.model_shapes import CompactionInput
from perdure.domain.agents import JOB_SETTINGS, Agent, AgentType, Sleeptime
from perdure.domain.base import given
from perdure.domain.errors import Invalid, describe_violations
from perdure.domain.memory.blocks import Block
from perdure.domain.memory.bundles import AgentCopy, ArchiveCopy, BlockCopy, Bundle, FileCopy
from perdure.domain.memory.files import File, OpenFile
from perdure.domain.memory.passages import CHUNK_TOKENS, Archive, ArchiveKind
from perdure.domain.memory.skills import SkillFiles
from perdure.domain.models.models import NEW_COMPACTION, Compaction, Model
from perdure.domain.rules.rule_checks import check_rules
from perdure.domain.rules.rules import Rule, RuleType
from perdure.domain.tools.tools import SEND_MESSAGE
from perdure.memory import file_reader
from perdure.memory.context import prompt_texts
from perdure.memory.skills import checks
from perdure.tools.builtin.files import FILE_TOOLS

_SAME = (
    "name",
    "description",
    "system",
    "timezone",
    "tags",
    "metadata",
    "response_format",
    "message_buffer_autoclear",
    "max_files_open",
    "per_file_view_window_char_limit",
)
_NOT_CARRIED = (
    "identity_ids",
    "memory_variables",
    "initial_message_sequence",
    "memory_blocks",
    "hidden",
    "template_id",
    "base_template_id",
)


@dataclass
class Reader:
    """Turns an agent file into a bundle, and notes what it cannot carry over."""

    scope: Scope
    file: AgentFile
    model: str | None
    embedding: str | None
    notes: list[str] = field(default_factory=list)
    message_ids: set[str] = field(default_factory=set)

    async def bundle(self) -> Bundle:
        """Reads the whole file. Its agents name their tools as the file does. Nothing is stored yet."""
        file = self.file
        blocks = {each.id: self._block(each) for each in file.blocks}
        archives = [self._archive(each, ArchiveKind.FOLDER) for each in file.sources]
        archives += [self._archive(each, ArchiveKind.ARCHIVE) for each in file.perdure.archives]
        copies = self._paired([await self._agent(each, blocks) for each in file.agents])
        self.notes += [
            f"The MCP server {each.get('server_name')} was not added. Endpoints in a file are not adopted."
            for each in file.mcp_servers
        ]
        carried = await asyncio.to_thread(self._skills)
        # The format does not say whose a skill is.
        copies = [copy if copy.agent.serves_id else copy.but(skills=carried) for copy in copies]
        self.notes += [
            f"The file {f.file_name} was left out, since its folder is missing."
            for f in file.files
            if f.source_id not in {s.id for s in file.sources}
        ]
        return Bundle(agents=copies, blocks=[*blocks.values()], archives=archives, tools=[])

    def _skills(self) -> list[SkillFiles]:
        found: dict[str, SkillFiles] = {}
        for stored in self.file.skills:
            where = f"The skill {stored.get('name')} was left out."
            if not stored.get("files"):
                self.notes.append(f"{where} The file only names its source, and endpoints in a file are not adopted.")
                continue
            try:
                content = SkillFiles.model_validate(given(**some(stored, "files", "binary_files")))
                if found.setdefault(name := checks.described(content)[0], content) != content:
                    raise Invalid(f"An earlier one is named {name}.")
            except (ValidationError, Invalid) as error:
                cause = describe_violations(error.errors()) if isinstance(error, ValidationError) else error
                self.notes.append(f"{where} {cause}")
        return [*found.values()]

    def _block(self, stored: StoredBlock) -> BlockCopy:
        where = f"Block {stored.rest.get('label') or stored.id}"
        fields = as_far_as_valid(BlockFields, some(stored.rest, *BlockFields.model_fields), self.notes, where).changes()
        block = Block.model_validate({"label": stored.id, **fields, "id": stored.id, "value": stored.value})
        if (size := len(block.value)) > MAX_BLOCK_LIMIT:
            raise Invalid(f"{where} has {size} characters, and a block can have {MAX_BLOCK_LIMIT}.")
        if size > block.limit:
            self.notes.append(f"{where}: its limit was raised from {block.limit} to {size}, to hold its text.")
        return BlockCopy(block=block.but(limit=max(block.limit, size)), revisions=stored.perdure.revisions)

    def _archive(self, stored: StoredSource, kind: ArchiveKind) -> ArchiveCopy:
        where = f"{kind.capitalize()} {stored.name}"
        fields = as_far_as_valid(
            FolderUpdate, some(stored.rest, "description", "instructions", "metadata"), self.notes, where
        ).changes()
        chunk = stored.rest.get("embedding_chunk_size") or stored.embedding_config.get("embedding_chunk_size")
        chunk_tokens = chunk if isinstance(chunk, int) and 20 <= chunk <= 2_000 else CHUNK_TOKENS
        held = {f.file_name: f for f in self.file.files if f.source_id == stored.id}
        if lost := sum(f.source_id == stored.id for f in self.file.files) - len(held):
            self.notes.append(f"{where}: {lost} files were left out, since later ones have their names.")
        return ArchiveCopy(
            archive=Archive(
                id=stored.id, tenant_id="", kind=kind, name=stored.name[:200], chunk_tokens=chunk_tokens, **fields
            ),
            embedding=models.embedding(self.scope, stored.embedding_config, self.embedding, self.notes, where),
            passages=stored.passages if isinstance(stored, StoredArchive) else [],
            files=[copy for each in held.values() for copy in self._file(each)],
        )

    def _file(self, stored: StoredFile) -> Iterator[FileCopy]:
        if not stored.content.strip():
            self.notes.append(f"The file {stored.file_name} was left out, since the agent file lacks its text.")
            return
        lines, ends = stored.content.split("\n"), [0, *accumulate(stored.perdure.page_lines)]
        is_paged = ends[-1] == len(lines) and all(count > 0 for count in stored.perdure.page_lines)
        pages = (
            ["\n".join(lines[start:end]) for start, end in pairwise(ends)]
            if is_paged
            else file_reader.paged(stored.content)
        )
        media_type = stored.file_type if is_paged or stored.file_type != file_reader.PDF else "text/plain"
        name = stored.file_name[:512]
        file = File(
            id=stored.id,
            folder_id=stored.source_id,
            name=name,
            original_name=name,
            media_type=media_type,
            size=len(stored.content.encode()),
        )
        yield FileCopy(file=file, pages=pages)

    async def _agent(self, stored: StoredAgent, blocks: Mapping[str, BlockCopy]) -> AgentCopy:
        agent, extras, name = await self._configured(stored), stored.perdure, stored.name
        if extras.conversations:
            conversations = await asyncio.to_thread(extensions.conversations_of, stored.id, extras)
        else:
            conversations = await asyncio.to_thread(
                letta_messages.conversations_of, stored, agent.type.heartbeats, self.notes, self.message_ids
            )
        for each in conversations:
            if (own := each.conversation.model) and (self.model or not await models.is_usable(self.scope, own.handle)):
                self.notes.append(f"{name}: a conversation that used {own.handle} uses the agent's model.")
                each.conversation.model = None
        known = {each.id for each in (*self.file.sources, *self.file.perdure.archives)}
        archive_ids = [*self._present([*extras.archive_ids, *stored.source_ids, *stored.folder_ids], known, name)]
        tool_names = {each.id: each.name for each in self.file.tools}
        tools = [tool_names[each] for each in self._present(stored.tool_ids, tool_names.keys(), name)]
        if agent.type.heartbeats:
            tools.append(SEND_MESSAGE)
        if {*stored.source_ids, *stored.folder_ids} & known:
            tools += FILE_TOOLS
        hidden = [
            *extras.secret_names,
            *(key for kind in ("secrets", "tool_exec_environment_variables") for key in _names(stored.rest.get(kind))),
        ]
        self.notes += [f"{name}: `{each}` was left out." for each in _NOT_CARRIED if stored.rest.get(each)]
        return AgentCopy(
            agent=agent,
            conversations=conversations,
            blocks={each: each in extras.read_only_blocks for each in self._one_for_each_label(stored, blocks)},
            tools={tool: extras.approvals.get(tool) for tool in tools},
            archive_ids=archive_ids,
            claims=extras.claims,
            many_valued=extras.many_valued,
            single_valued=extras.single_valued,
            kept_gates=extras.kept_gates,
            schedules=extensions.schedules_of(
                stored.id, name, agent.timezone, extras, [c.conversation.id for c in conversations[1:]], self.notes
            ),
            open_files=[
                *{
                    v.file_id: OpenFile(
                        file_id=v.file_id,
                        first_line=max(v.start_line, 1),
                        last_line=max(v.end_line, v.start_line, 1) if v.end_line else None,
                    )
                    for v in stored.files_agents
                    if v.is_open
                }.values()
            ],
            secret_names=[*dict.fromkeys(hidden)],
        )

    def _present(self, ids: list[str], known: Collection[str], where: str) -> Iterator[str]:
        for each in dict.fromkeys(ids):
            if each in known:
                yield each
            else:
                self.notes.append(f"{where}: {each} was left out, since the file does not hold it.")

    def _one_for_each_label(self, stored: StoredAgent, blocks: Mapping[str, BlockCopy]) -> Iterator[str]:
        labels = set()
        for block_id in self._present(stored.block_ids, blocks, stored.name):
            if (label := blocks[block_id].block.label) in labels:
                self.notes.append(f"{stored.name}: a second block labelled {label!r} was stored, but not attached.")
            else:
                labels.add(label)
                yield block_id

    async def _configured(self, stored: StoredAgent) -> Agent:
        name, extras = stored.name, stored.perdure
        window = (
            None
            if extras.follows_model_window
            else stored.rest.get("context_window_limit") or stored.llm_config.get("context_window")
        )
        fields = some(stored.rest, *_SAME) | given(name=name, flow=extras.flow, context_window_limit=window)
        fallback = await models.fallback(self.scope, extras.fallback_model, self.notes, name)
        fields |= given(fallback_model=fallback, tokens_per_day=extras.tokens_per_day or None)
        fields |= given(retention=extras.retention) | some(extras.job_settings, *JOB_SETTINGS)
        body, model = (
            as_far_as_valid(AgentUpdate, fields, self.notes, name),
            await models.chat_model(self.scope, stored, self.model, self.notes),
        )
        if stored.agent_type not in set(AgentType):
            self.notes.append(f"{name}: Perdure has no {stored.agent_type}, so it is a {AgentType.LETTA_V1}.")
        agent = Agent(
            **{
                "name": name[:256] or "agent",
                **body.given("description", "timezone", "tags", "metadata", "context_window_limit"),
                **body.given("fallback_model", "tokens_per_day", *JOB_SETTINGS),
            },
            **given(
                autoclear=body.message_buffer_autoclear,
                max_open_files=body.max_files_open,
                open_file_chars=body.per_file_view_window_char_limit,
            ),
            id=stored.id,
            tenant_id="",
            key=extras.key and extras.key[:256],
            type=AgentType(stored.agent_type) if stored.agent_type in set(AgentType) else AgentType.LETTA_V1,
            instructions=prompt_texts.DEFAULT_INSTRUCTIONS if body.system is None else body.system,
            memory_instructions=extras.memory_instructions,
            model=model,
            embedding=models.embedding(self.scope, stored.embedding_config, self.embedding, self.notes, name),
            compaction=await self._compaction(stored, model),
            response_format=body.response_format and await body.response_format.response_format(),
            rules=[*self._rules(stored)],
            flow=body.flow and body.flow.flow(),
            retention=body.retention and body.retention.retention(),
        )
        try:
            await asyncio.to_thread(check_rules, agent.rules, agent.flow, agent.type.heartbeats)
        except Invalid as refusal:
            self.notes.append(f"{name}: its rules were left out, but for approvals. {refusal}")
            return agent.but(rules=[rule for rule in agent.rules if rule.type is RuleType.APPROVAL], flow=None)
        return agent

    def _rules(self, stored: StoredAgent) -> Iterator[Rule]:
        for rule in stored.tool_rules:
            try:
                yield ToolRule.model_validate(
                    {name: value for name, value in rule.items() if value not in ([], {})}
                ).rule()
            except ValidationError as error:
                cause = describe_violations(error.errors())
                self.notes.append(f"{stored.name}: a rule on {rule.get('tool_name')} was left out. {cause}")

    async def _compaction(self, stored: StoredAgent, model: Model) -> Compaction:
        if not isinstance(settings := stored.rest.get("compaction_settings"), dict):
            return NEW_COMPACTION
        fields = some(settings, *CompactionInput.model_fields)
        if (summarizer := fields.get("model")) and (
            self.model or not await models.is_usable(self.scope, str(summarizer))
        ):
            self.notes.append(f"{stored.name}: its own model summarizes, instead of {summarizer}.")
            fields |= {"model": None, "model_settings": None}
        try:
            return await as_far_as_valid(CompactionInput, fields, self.notes, stored.name).applied_to(
                NEW_COMPACTION, model, self.scope.models.catalog
            )
        except Invalid as refusal:
            self.notes.append(f"{stored.name}: its compaction settings were left out. {refusal}")
            return NEW_COMPACTION

    def _paired(self, copies: list[AgentCopy]) -> list[AgentCopy]:
        by_id, taken = {copy.agent.id: copy for copy in copies}, set[str]()
        for group in self.file.groups:
            config = group.manager_config
            pair = [by_id.get(each) for each in dict.fromkeys([config.manager_agent_id, *group.agent_ids])]
            free = [copy for copy in pair if copy and copy.agent.id not in taken]
            if config.manager_type != "sleeptime" or not len(free) == len(pair) == 2:
                self.notes.append(f"A group of the type {config.manager_type} was left out. Its agents stand alone.")
                continue
            main, helper = free
            settings = Sleeptime(
                helper_id=helper.agent.id, frequency=config.sleeptime_agent_frequency, idle_seconds=config.idle_seconds
            )
            by_id[main.agent.id] = main.but(agent=main.agent.but(sleeptime=settings))
            by_id[helper.agent.id] = helper.but(agent=helper.agent.but(serves_id=main.agent.id))
            taken |= {main.agent.id, helper.agent.id}
        return [*by_id.values()]


def _names(secrets: object) -> list[str]:
    return [*map(str, secrets)] if isinstance(secrets, dict) else []
