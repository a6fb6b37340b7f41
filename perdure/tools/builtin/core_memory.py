"""The tools with which an agent edits its blocks."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

import regex
from pydantic import AliasChoices, Field

from perdure.domain.agents import AgentType
from perdure.domain.errors import Conflict, Invalid, Refusal
from perdure.domain.memory.blocks import Block
from perdure.domain.text import as_typed
from perdure.domain.tools.tools import Occasion, Trait
from perdure.llm import tokens
from perdure.memory import blocks
from perdure.memory.context import markup, prompt_texts, snapshots
from perdure.store.runs import conversations, refusals
from perdure.store.runs.refusals import Refused
from perdure.tools.builtin.base import Edit, EditScope
from perdure.tools.results import Result

_QUOTATION = "The text to change, copied exactly from the block."
_REPLACEMENT = "What replaces it. Empty deletes it."


def _on_news(text: str) -> Occasion:
    example = {"I adopted a greyhound called Pip.": {"label": "human", text: "Has a greyhound called Pip"}}
    return Occasion(when="The user tells you something new that is worth keeping", examples=example)


def _on_change(old: str, new: str) -> Occasion:
    example = {
        "I gave up nursing, I teach now.": {"label": "human", old: "Works as a nurse", new: "Works as a teacher"}
    }
    return Occasion(when="Something in a block is no longer true, or is to be forgotten", examples=example)


class BlockEdit(Edit):
    """A tool that gives one block a new value."""

    traits = (Trait.WRITES_MEMORY, Trait.SAVES, Trait.EDITS_BLOCKS)

    label: str

    @abstractmethod
    def edited(self, block: Block, *, up_to_date: bool) -> str:
        """The new value. `up_to_date` says whether the model has seen the block's current version."""

    async def apply(self, scope: EditScope) -> str:
        block, conversation = await writable(scope, self.label), scope.conversation
        up_to_date = conversation is None or conversation.seen_blocks.get(block.id) == block.version
        value = self.edited(block, up_to_date=up_to_date and bool(scope.snapshot.core_memory.text))
        revised = await _write(scope, block, value)
        if conversation and up_to_date:  # Otherwise a notice must still tell the model what the other writer did.
            seen = {**conversation.seen_blocks, block.id: revised.version}
            await conversations.change(scope.conn, conversation, seen_blocks=seen)
        return prompt_texts.block_change(block.label, block.value, value)


async def writable(scope: EditScope, label: str) -> Block:
    block = await blocks.labelled(scope.conn, scope.agent.id, label, lock=True)
    if block.read_only:
        raise Invalid(f"Block {block.label!r} is read-only. Use another block, or tell the user.")
    return block


async def apply_changes(scope: EditScope, result: Result) -> Result:
    """Saves what a Python tool did to its `agent_state`, all or nothing."""
    try:
        async with scope.conn.savepoint():
            for read, value in sorted(result.block_changes, key=lambda change: change[0].id):
                block = await writable(scope, read.label)
                if (block.id, block.value) != (read.id, read.value):
                    raise Conflict(f"Someone else changed block {block.label!r} while the tool ran.")
                await _write(scope, block, value)
    except Refusal as refusal:
        refused = Refused(
            agent_id=scope.agent.id,
            what="a tool's change to agent_state",
            reason=str(refusal),
            step_id=scope.author.step_id,
        )
        await refusals.record(scope.conn, refused)
        said = f"The tool ran, but its changes to memory were refused. {refusal}\nIt returned: {result.text}"
        return replace(result, value=said, ok=False)
    return result


async def _write(scope: EditScope, block: Block, value: str) -> Block:
    if len(block.value) < len(value) <= block.limit:
        await check_window(scope, block.but(value=value))
    return await blocks.revise(scope.conn, block, scope.author, value=value)


async def check_window(scope: EditScope, grown: Block) -> None:
    """A block's limit may be larger than the window. An agent that filled it could never take another turn."""
    snapshot = scope.snapshot
    kept_free = max(snapshot.context_window // 5, snapshots.LEAST_ROOM * 3 // 2)
    allowed = snapshot.core_memory.tokens + snapshot.room - kept_free
    others = [block for block in await blocks.of_agent(scope.conn, scope.agent.id) if block.id != grown.id]
    text = snapshots.core_memory([*others, grown])
    if len(text.encode()) > allowed and (size := tokens.count(text)) > allowed:
        raise Invalid(
            f"Core memory would take {size} tokens, and your context window has room for {max(allowed, 0)}. "
            "Shorten a block first."
        )


def _appended(value: str, addition: str) -> str:
    return value + addition if not value or value.endswith("\n") else f"{value}\n{addition}"


def _places_of(wanted: str, text: str, form: Callable[[str], str]) -> list[slice]:
    """Where a text has another, once both are in one form. No place begins or ends between a letter and its accent."""
    if text.isascii():
        return [slice(*each.span()) for each in regex.finditer(regex.escape(form(wanted)), text) if each[0]]
    letters, places = list[str](), {0: 0}  # Where each letter of the text ends, by where it ends in that form.
    length = 0
    for letter in regex.finditer(r"\r|\X", text):
        letters.append(form(letter[0]))
        length += len(letters[-1])
        places[length] = letter.end()
    spans = (each.span() for each in regex.finditer(regex.escape(form(wanted)), "".join(letters)) if each[0])
    return [slice(places[start], places[end]) for start, end in spans if start in places and end in places]


def _replaced(block: Block, old: str, new: str) -> str:
    if not old and block.value:
        raise Invalid("The text to replace is empty. Quote it from the block.")
    old = old if old in block.value else markup.unescape(old)
    if not old:
        return new
    places = _places_of(old, block.value, str) or _places_of(old, block.value, as_typed)
    if (found := len(places)) == 1:
        return block.value[: places[0].start] + new + block.value[places[0].stop :]
    if not found and old.strip() and (last := _places_of(old, f"{block.value}\n", as_typed)):
        return block.value[: last[0].start] + new.removesuffix("\n")  # As the prompt shows its last line.
    if found:
        raise Invalid(f"That text is in block {block.label!r} {found} times. Quote enough around it to single one out.")
    raise Invalid(
        f"Nothing was changed. Copy the text to change exactly, or add a new line instead. "
        f"That text is not in block {block.label!r}, which reads:\n{block.value}"
    )


class MemoryInsert(BlockEdit):
    """Save something new to a memory block. Use it when you learn something that will matter later."""

    name = "memory_insert"
    default_for = (AgentType.LETTA_V1, AgentType.MEMGPT_V2, AgentType.SLEEPTIME)
    occasion = _on_news("new_string")
    advanced_arguments = ("insert_line",)

    new_string: str = Field(description="One short line.", validation_alias=AliasChoices("new_string", "new_str"))
    insert_line: int = Field(-1, description="The line to insert after. 0 is the top; leave out for the end.")

    def edited(self, block: Block, *, up_to_date: bool) -> str:
        if self.insert_line == -1 or not block.value:
            return _appended(block.value, self.new_string)
        lines = block.value.split("\n")
        if not 0 <= self.insert_line <= len(lines):
            raise Invalid(f"insert_line must be between 0 and {len(lines)}, or left out.")
        return "\n".join([*lines[: self.insert_line], self.new_string, *lines[self.insert_line :]])


class MemoryReplace(BlockEdit):
    """Correct or delete text in a memory block. Use it when something there is no longer true."""

    name = "memory_replace"
    default_for = (AgentType.LETTA_V1, AgentType.MEMGPT_V2, AgentType.SLEEPTIME)
    occasion = _on_change("old_string", "new_string")

    old_string: str = Field(description=_QUOTATION, validation_alias=AliasChoices("old_string", "old_str"))
    new_string: str = Field(description=_REPLACEMENT, validation_alias=AliasChoices("new_string", "new_str"))

    def edited(self, block: Block, *, up_to_date: bool) -> str:
        return _replaced(block, self.old_string, self.new_string)


class MemoryRethink(BlockEdit):
    """Rewrite a whole memory block. Use it only to reorganize or shorten one."""

    name = "memory_rethink"
    default_for = (AgentType.SLEEPTIME,)

    new_memory: str

    def edited(self, block: Block, *, up_to_date: bool) -> str:
        if not up_to_date:
            raise Conflict(
                f"Someone else changed block {block.label!r} after you read it, and this rewrite would undo that. "
                f"Start again from its current text:\n{block.value}"
            )
        return self.new_memory


class CoreMemoryAppend(BlockEdit):
    """Save something new to a memory block. Use it when you learn something that will matter later."""

    name = "core_memory_append"
    default_for = (AgentType.MEMGPT,)
    occasion = _on_news("content")

    content: str

    def edited(self, block: Block, *, up_to_date: bool) -> str:
        return _appended(block.value, self.content)


class CoreMemoryReplace(BlockEdit):
    """Correct or delete text in a memory block. Use it when something there is no longer true."""

    name = "core_memory_replace"
    default_for = (AgentType.MEMGPT,)
    occasion = _on_change("old_content", "new_content")

    old_content: str = Field(description=_QUOTATION)
    new_content: str = Field(description=_REPLACEMENT)

    def edited(self, block: Block, *, up_to_date: bool) -> str:
        return _replaced(block, self.old_content, self.new_content)
