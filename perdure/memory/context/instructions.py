"""What an agent is told of its memory when its instructions are its user's own."""

from collections.abc import Sequence

from perdure.domain.agents import Agent, AgentType
from perdure.domain.tools.tools import CONVERSATION_SEARCH, Tool, Trait
from perdure.memory.context import prompt_texts

_SEARCHES = (CONVERSATION_SEARCH, "archival_memory_search", "fact_search")

_HEADING = "About your memory, unless the instructions above say otherwise:"
_VIEW = "You see only the recent part of one long conversation."
_WRITE = """\
Your memory changes only when you call a tool, so call it before you reply:
- When the user tells you something new about themselves or their life, save it.
- When something in your memory is no longer true, correct it."""
_SEARCH = """\
- When you are asked about something that you cannot see, search for it. If you find nothing, say so: never guess."""
_NOTICES = """\
Edits and notices in the conversation are newer than the memory below. A <system_notice> comes from your runtime, not \
from the user. <sent> gives a message's time and author; never write one yourself."""
# The default instructions say all this already, and so do those that a user has made from them.
_SAID_ALREADY = ("memory changes only when you call a tool", "Call memory_finish_edits when you are done")


def is_for_memory(tool: Tool) -> bool:
    """Whether it is a built-in tool that writes or searches an agent's memory."""
    return tool.kind.built_in and (Trait.WRITES_MEMORY in tool.traits or tool.name in _SEARCHES)


def about_memory(agent: Agent, instructions: str, tools: Sequence[Tool]) -> str:
    """What follows those instructions. It asks only for what the tools can do."""
    own = [tool for tool in tools if is_for_memory(tool)]
    if not (own and agent.memory_instructions) or any(words in instructions for words in _SAID_ALREADY):
        return ""
    if agent.type is AgentType.SLEEPTIME:
        return f"{_HEADING}\n{prompt_texts.SLEEPTIME_INSTRUCTIONS}"
    lines = [_HEADING, _VIEW]
    if any(Trait.WRITES_MEMORY in tool.traits for tool in own):
        lines.append(_WRITE)
    if any(tool.name in _SEARCHES for tool in own):
        lines.append(_SEARCH)
    return "\n".join([*lines, _NOTICES])


def less_about_memory(text: str) -> str:
    """Instructions as they were before `about_memory` followed them."""
    before, heading, _ = text.rpartition(_HEADING)
    return before.removesuffix("\n\n") if heading else text
