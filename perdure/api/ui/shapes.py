"""What `useChat` sends. It sends its whole history each time, and only the last message is read."""

from typing import Annotated, Any, Literal, TypeVar

from fastapi import Path
from pydantic import BaseModel, Field, ValidationError

from perdure.api.approvals.shapes import CallAnswer
from perdure.api.messages.inputs import SentMessage
from perdure.api.shapes import Input
from perdure.domain.base import Json
from perdure.domain.errors import Invalid, describe_violations
from perdure.domain.text import to_json_text

M = TypeVar("M", bound=BaseModel)
ChatId = Annotated[str, Path(max_length=256, description="`default`, a conversation's id, or any name for a new one.")]


class UiMessage(BaseModel):
    id: str = Field(min_length=1, max_length=256)
    role: Literal["user", "assistant"]
    parts: list[Json]
    metadata: Any = Field(None, description="The page's own. No model would see it.")

    def sent(self) -> SentMessage:
        if self.role != "user":
            raise Invalid("The last of `messages` must be a user's.")
        content, files = [], []
        for part in self.parts:
            url = str(part.get("url"))
            if part.get("type") == "text":
                content.append({"text": part.get("text")})
            elif part.get("type") == "file" and url.startswith("data:"):
                files.append({"name": part.get("filename") or "file", "media_type": part.get("mediaType"), "data": url})
            elif part.get("type") == "file" and str(part.get("mediaType")).startswith("image/"):
                content.append({"source": {"url": url}})
            else:
                raise Invalid("A message's `parts` can be text, files as data URLs, and links to images.")
        return _valid(SentMessage, {"role": "user", "content": content, "files": files, "otid": self.id})

    def results(self, call_ids: list[str]) -> list[CallAnswer]:
        """Those that it has for these calls."""
        found = []
        for part in (part for part in self.parts if part.get("toolCallId") in call_ids):
            is_error = part.get("state") == "output-error"
            if is_error or part.get("state") == "output-available":
                value = part.get("errorText" if is_error else "output")
                text = value if isinstance(value, str) else to_json_text(value)
                found.append(
                    CallAnswer(
                        tool_call_id=part["toolCallId"], tool_return=text, status="error" if is_error else "success"
                    )
                )
        return found


class ChatRequest(Input):
    id: str = Field(min_length=1, max_length=256, description="The chat: as `chat_id`.")
    messages: list[Json] = Field(min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = Field(None, alias="messageId")
    background: bool = Field(False, description="Ours. The reply goes on when the page is closed.")

    @property
    def last(self) -> UiMessage:
        return _valid(UiMessage, self.messages[-1])


def _valid(model: type[M], fields: Json) -> M:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise Invalid(f"The last of `messages`: {describe_violations(error.errors())}") from None
