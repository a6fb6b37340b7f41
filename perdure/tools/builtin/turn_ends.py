"""The tools with which a model ends its turn."""

from perdure.domain.agents import AgentType
from perdure.domain.tools.tools import FINISH_EDITS, SEND_MESSAGE
from perdure.tools.builtin.base import Edit, EditScope


class SendMessage(Edit):
    """Say something to the user. This ends your turn."""

    name = SEND_MESSAGE
    default_for = (AgentType.MEMGPT_V2, AgentType.MEMGPT)

    message: str

    async def apply(self, scope: EditScope) -> str:
        return "Sent."


class FinishEdits(Edit):
    """Say that the memory is up to date. This ends your pass."""

    name = FINISH_EDITS
    default_for = (AgentType.SLEEPTIME,)

    async def apply(self, scope: EditScope) -> str:
        return "Finished."
