"""The part of a prompt that lists an agent's skills."""

from collections.abc import Sequence

from perdure.domain.memory.skills import Skill
from perdure.llm import tokens
from perdure.memory.context import markup, prompt_texts

MOST_TOKENS = 3_000
_FRAME_TOKENS = 70
_LEAST_DESCRIPTION_TOKENS = 8


def section(held: Sequence[Skill], budget: int) -> str:
    """Names and descriptions. If they do not fit, descriptions are cut short, then left out, and then names too."""
    room = min(budget, MOST_TOKENS) - _FRAME_TOKENS
    lines = [f"{skill.name}: {skill.description}" for skill in held]
    if len(tokens.whole_lines(lines, room)) < len(held):
        share = (room - sum(tokens.count(skill.name) + 4 for skill in held)) // max(len(held), 1)
        is_worth_it = share >= _LEAST_DESCRIPTION_TOKENS
        lines = [f"{s.name}: {tokens.head(s.description, share)}" if is_worth_it else s.name for s in held]
    shown = tokens.whole_lines(lines, room)
    more = [prompt_texts.MORE_SKILLS.format(count=len(held) - len(shown))] if len(shown) < len(held) else []
    # Not a tag of its own: a new one would have to be escaped in messages, which would change past prompts.
    return markup.element("files", "\n".join([prompt_texts.SKILLS, *shown, *more]), of="skills")
