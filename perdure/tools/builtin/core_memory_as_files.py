"""Two more ways to edit blocks, which models know from working with files."""

import re
from typing import Literal

from pydantic import AliasChoices, Field

from perdure.domain.errors import Conflict, Invalid
from perdure.domain.memory.blocks import Block
from perdure.memory import blocks
from perdure.tools.builtin.base import Edit, EditScope
from perdure.tools.builtin.core_memory import BlockEdit, MemoryInsert, MemoryReplace, check_window, writable

_ROOT = re.compile(r"^/?(memories(/|$))?")
_HEADERS = ("*** Begin Patch", "*** End Patch", "*** Update ", "--- ", "+++ ")


class MemoryApplyPatch(BlockEdit):
    """Edit a core memory block with a unified diff. Hunks are found by their text, so line numbers are ignored."""

    name = "memory_apply_patch"

    patch: str = Field(description="Lines that start with a space (context), - or +. @@ separates hunks.")

    def edited(self, block: Block, *, up_to_date: bool) -> str:
        lines = block.value.split("\n") if block.value else []
        for before, after in self._hunks():
            places = (
                [at for at in range(len(lines) + 1) if lines[at : at + len(before)] == before]
                if before
                else [len(lines)]
            )
            if len(places) != 1:
                raise Invalid(
                    f"A hunk matches block {block.label!r} in {len(places)} places, not one, so nothing was changed. "
                    f"The block reads:\n{block.value}"
                )
            lines[places[0] : places[0] + len(before)] = after
        return "\n".join(lines)

    def _hunks(self) -> list[tuple[list[str], list[str]]]:
        hunks: list[tuple[list[str], list[str]]] = [([], [])]
        for line in self.patch.replace("\r\n", "\n").rstrip("\n").split("\n"):
            before, after = hunks[-1]
            if line.startswith("@@"):
                hunks.append(([], []))
            elif line.startswith(("*** End Patch", "\\")) or (hunks == [([], [])] and line.startswith(_HEADERS)):
                continue
            elif line[:1] in ("", " ", "-", "+"):
                before += [line[1:]] if line[:1] != "+" else []
                after += [line[1:]] if line[:1] != "-" else []
            else:
                raise Invalid(f"Each line of a hunk starts with a space, - or +. This one does not: {line[:100]}")
        if not (changing := [hunk for hunk in hunks if hunk[0] != hunk[1]]):
            raise Invalid("The patch changes nothing.")
        return changing


class Memory(Edit):
    """Manage core memory blocks as files, at /memories/<label>."""

    name = "memory"
    traits = BlockEdit.traits

    command: Literal["view", "create", "str_replace", "insert", "delete", "rename"]
    path: str = ""
    file_text: str = Field("", description="For create.")
    description: str | None = Field(None, description="For create and rename.", max_length=10_000)
    old_string: str = Field("", validation_alias=AliasChoices("old_string", "old_str"))
    new_string: str = Field("", validation_alias=AliasChoices("new_string", "new_str"))
    insert_line: int = -1
    insert_text: str = ""
    old_path: str = ""
    new_path: str = ""

    async def apply(self, scope: EditScope) -> str:
        label = _label(self.path or self.old_path)
        match self.command:
            case "view" if not label:
                return "\n".join(
                    f"/memories/{block.label}" for block in await blocks.of_agent(scope.conn, scope.agent.id)
                )
            case "view":
                return (await blocks.labelled(scope.conn, scope.agent.id, label)).value
            case "create":
                return await self._create(scope, label)
            case "str_replace":
                return await MemoryReplace(label=label, old_string=self.old_string, new_string=self.new_string).apply(
                    scope
                )
            case "insert":
                return await MemoryInsert(label=label, new_string=self.insert_text, insert_line=self.insert_line).apply(
                    scope
                )
            case "delete":
                # Detached, not destroyed: others may share it, and its revisions stay.
                await blocks.detach(scope.conn, scope.agent.id, (await writable(scope, label)).id)
                return f"Block {label!r} is no longer in your memory."
            case "rename":
                return await self._rename(scope, label)

    async def _create(self, scope: EditScope, label: str) -> str:
        if not label:
            raise Invalid("Give a path, such as /memories/notes.")
        if any(block.label == label for block in await blocks.of_agent(scope.conn, scope.agent.id)):
            raise Conflict(f"Block {label!r} exists. Edit it instead.")
        block = Block(label=label, value=self.file_text, description=self.description)
        await check_window(scope, block)
        await blocks.create(scope.conn, scope.agent.tenant_id, block, scope.agent.id, scope.author)
        await blocks.attach(scope.conn, scope.agent.id, block)
        return f"Block {label!r} was created."

    async def _rename(self, scope: EditScope, label: str) -> str:
        block = await writable(scope, label)
        changes = {"label": _label(self.new_path) or label, "description": self.description or block.description}
        await check_window(scope, block.but(**changes))
        renamed = await blocks.revise(scope.conn, block, scope.author, **changes)
        return f"Block {label!r} is now labelled {renamed.label!r}, and described as {renamed.description!r}."


def _label(path: str) -> str:
    if len(label := _ROOT.sub("", path.strip())) > 256:
        raise Invalid("A label has at most 256 characters.")
    return label
