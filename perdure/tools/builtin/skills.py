"""The tools that open and write skills."""

from pydantic import Field

from perdure.domain.errors import Invalid, NotFound
from perdure.domain.memory.skills import SKILL_FILE, SKILL_OPEN, SKILL_WRITE, Skill, SkillFiles
from perdure.domain.text import to_json_text
from perdure.domain.tools.tools import Trait
from perdure.llm import tokens
from perdure.memory.index.terms import terms_of
from perdure.memory.skills import checks
from perdure.memory.skills import store as skills
from perdure.store.runs import conversations
from perdure.tools.builtin.base import Edit, EditScope, Lookup, LookupScope
from perdure.tools.builtin.result_pages import NOTE_TOKENS, Offset

_SUGGESTED = 8
_LISTED_FILES = 40


class SkillOpen(Lookup):
    """Read a skill's instructions, or another of its files. Do it before a task that a skill describes."""

    name_: str = Field(alias="name", description="Its name. Other words find the skills that have them.")
    file: str = Field("", description=f"By default, {SKILL_FILE}.")
    offset: Offset = Field(0, description="Characters to skip.")

    name = SKILL_OPEN
    advanced_arguments = ("offset",)

    async def find(self, scope: LookupScope) -> str:
        async with scope.database.connection() as conn:
            if not (skill := await skills.named(conn, scope.agent, self.name_.strip())):
                raise NotFound(self._suggestions(await skills.of_agent(conn, scope.agent)))
            content = await skills.files_of(conn, skill)
        path, others = self.file.removeprefix("./") or SKILL_FILE, [p for p in content.paths if p != SKILL_FILE]
        listed = ", ".join(others[:_LISTED_FILES])
        if len(others) > _LISTED_FILES:
            listed += " and more"
        if path in content.binary_files:
            raise Invalid(f"{path} is not text. Code in run_code can read it, as skills/{skill.name}/{path}.")
        if path not in content.files:
            raise NotFound(f"The skill has no file {path[:300]}. It has: {listed or SKILL_FILE}.")
        notes = []
        if path == SKILL_FILE and others:
            notes.append(
                f"[Its other files: {listed}. For run_code, if you have it, they are in skills/{skill.name}/.]"
            )
        room = scope.result_tokens - NOTE_TOKENS - sum(map(tokens.count, notes))
        text = tokens.head(content.files[path][self.offset :], max(room, 20))
        if (end := self.offset + len(text)) < len(content.files[path]):
            notes.append(f"[{len(content.files[path]) - end} more characters, from offset={end}]")
        return "\n".join([text, *notes])

    def _suggestions(self, held: list[Skill]) -> str:
        wanted = terms_of(self.name_[:1_000]).keys()
        shared = {skill: len(wanted & terms_of(f"{skill.name} {skill.description}").keys()) for skill in held}
        nearest = sorted(held, key=lambda skill: -shared[skill])[:_SUGGESTED]
        return "\n".join(
            ["No skill has that name. The nearest:", *(f"{s.name}: {s.description[:300]}" for s in nearest)]
        )


class SkillWrite(Edit):
    """Keep a procedure that has worked as a skill, or improve one of yours. It replaces that skill's instructions."""

    name_: str = Field(alias="name", description="Lower-case words with hyphens, such as refund-an-order.")
    description: str = Field(description="What it does, and when to use it.")
    instructions: str = Field(pattern=r"\S", description="The steps, in Markdown.")

    name = SKILL_WRITE
    traits = (Trait.WRITES_MEMORY, Trait.SAVES)

    async def apply(self, scope: EditScope) -> str:
        conn, agent = scope.conn, scope.agent
        fields = f"name: {to_json_text(self.name_)}\ndescription: {to_json_text(' '.join(self.description.split()))}"
        old = await skills.named(conn, agent, self.name_, lock=True)
        if old and not await skills.is_own(conn, agent, old):
            raise Invalid(f"The skill {old.name} is shared, so you cannot change it. Keep yours under another name.")
        content = await skills.files_of(conn, old) if old else SkillFiles(files={})
        content = content.but(files=content.files | {SKILL_FILE: f"---\n{fields}\n---\n{self.instructions}"})
        name, description = checks.described(content)
        if old:
            skill = await skills.revise(conn, old, description, content, scope.author)
        else:
            skill = Skill(name=name, description=description, created_with=agent.memory_id)
            await skills.create(conn, agent.tenant_id, skill, content, scope.author)
            await skills.attach(conn, agent, skill)
        if scope.conversation:
            await conversations.change(conn, scope.conversation, outdated=True)
        return f"The skill {skill.name} is kept, as version {skill.version}."
