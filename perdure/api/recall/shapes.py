"""The shapes of a transcript that is brought from elsewhere."""

from pydantic import Field

from perdure.api.messages.inputs import MessageInput
from perdure.api.shapes import Input, Moment

MAX_IMPORTED = 10_000


class PastMessage(MessageInput):
    created_at: Moment | None = Field(
        None, description="With no zone, in the agent's. By default, that of the message before."
    )


class ImportRequest(Input):
    messages: list[PastMessage] = Field(max_length=MAX_IMPORTED)
