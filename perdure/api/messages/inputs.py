"""Messages as callers send them."""

import binascii
from base64 import b64decode
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, StrictBool, Tag, model_validator

from perdure import schema_checks
from perdure.api.approvals.shapes import AnswerInput
from perdure.api.messages.shapes import View
from perdure.api.rules.shapes import ToolName
from perdure.api.server.model_shapes import Handle, TurnFormatInput
from perdure.api.shapes import Document, Input, Name, Small
from perdure.domain.json_schema import object_schema
from perdure.domain.runs.attachments import MAX_FILES, SentFile
from perdure.domain.runs.busy import IfBusy, MergeSeconds, check_sending
from perdure.domain.runs.limits import MaxSteps
from perdure.domain.runs.messages import Image, Message, Part, Role, Text
from perdure.domain.runs.requesters import Audience, RequestContext, RequestSecrets
from perdure.domain.tools.tools import ToolSchema

MAX_MESSAGES = 1_000
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


CallbackUrl = Annotated[str, Field(max_length=2_000, description="Gets a signed POST when the run pauses or ends.")]


class ImageSource(Input):
    unsupported = ("file_id",)

    type: Literal["url", "base64"] | None = None
    url: str | None = None
    media_type: str | None = None
    data: str | None = None
    detail: Literal["low", "high", "auto"] | None = None

    def image(self) -> Image:
        return Image(
            url=self.url or f"data:{self.media_type};base64,{''.join((self.data or '').split())}", detail=self.detail
        )

    @model_validator(mode="after")
    def _providers_can_read_it(self) -> Self:
        if bool(self.url) == bool(self.data):
            raise ValueError("an image needs either `url`, or `data` and `media_type`")
        if not (inline := self.image().inline()):
            if not self.image().url.startswith(("https://", "http://")):
                raise ValueError("an image's `url` must start with https://, http:// or data:")
            return self
        if inline[0] not in _IMAGE_TYPES:
            raise ValueError(f"an image's `media_type` must be one of {', '.join(_IMAGE_TYPES)}")
        try:
            b64decode(inline[1], validate=True)
        except binascii.Error:
            raise ValueError("an image's `data` is not base64") from None
        return self


class ContentInput(Input):
    unsupported = ("signature",)

    type: Literal["text", "image"] | None = None
    text: str | None = None
    source: ImageSource | None = None

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if (self.text is None) == (self.source is None):
            raise ValueError("content needs either `text` or an image's `source`")
        return self


Content = Annotated[
    list[ContentInput],
    Field(max_length=100),
    BeforeValidator(
        lambda content: [{"text": content}] if isinstance(content, str) else content,
        json_schema_input_type=str | list[ContentInput],
    ),
]


class MessageInput(Input):
    unsupported = ("batch_item_id", "group_id")

    type: Literal["message"] = "message"
    role: Literal["user", "system", "assistant"]
    content: Content
    name: Name | None = None
    otid: Name | None = Field(None, description="Sending the same otid again joins the first run.")
    sender_id: Name | None = None

    def parts(self) -> list[Part]:
        parts: list[Part] = [
            item.source.image() if item.source else Text(text=item.text or "") for item in self.content
        ]
        return [part for part in parts if not isinstance(part, Text) or part.text.strip()]

    def message(self) -> Message:
        return Message(
            role=Role(self.role), parts=self.parts(), name=self.name, otid=self.otid, sender_id=self.sender_id
        )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.parts():
            raise ValueError("`content` is empty")
        if self.role != "user" and any(item.source for item in self.content):
            raise ValueError("only a user's message can hold an image")
        return self


class SentMessage(MessageInput):
    """A message of a turn, which can carry files: as `files`, or as parts of its `content`."""

    content: Content = []
    files: list[SentFile] = Field([], description="Ours. PDFs, images, and the text formats that folders take.")

    @model_validator(mode="before")
    @classmethod
    def _files_in_content(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and isinstance(content := data.get("content"), list)):
            return data
        if not (files := [part for part in content if isinstance(part, dict) and part.get("type") == "file"]):
            return data
        if data.get("files"):
            raise ValueError("give files either as `files` or in `content`")
        sent = [{name: value for name, value in part.items() if name != "type"} for part in files]
        return {**data, "content": [part for part in content if part not in files], "files": sent}

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.parts() or self.files):
            raise ValueError("`content` is empty")
        if self.role != "user" and (self.files or any(item.source for item in self.content)):
            raise ValueError("only a user's message can hold an image or a file")
        return self


def _kind_of(sent: Any) -> str:
    is_answer = isinstance(sent, dict) and (sent.get("type") in ("approval", "tool_return") or "approvals" in sent)
    return "answer" if is_answer else "message"


AnyInput = Annotated[
    Annotated[SentMessage, Tag("message")] | Annotated[AnswerInput, Tag("answer")], Discriminator(_kind_of)
]


class ClientTool(Input):
    name: ToolName
    description: Small[str] = ""
    parameters: Document = {}


async def client_schemas(offered: Sequence[ClientTool]) -> list[ToolSchema]:
    await schema_checks.check({tool.name: tool.parameters for tool in offered})
    return [
        ToolSchema(name=tool.name, description=tool.description, parameters=object_schema(tool.parameters, tool.name))
        for tool in offered
    ]


class SendRequest(View):
    unsupported: ClassVar[tuple[str, ...]] = (
        "client_skills",
        "return_logprobs",
        "return_token_ids",
        "top_logprobs",
    )

    messages: list[AnyInput] = Field([], max_length=MAX_MESSAGES)
    client_tools: list[ClientTool] = Field([], max_length=1000)
    input: Content | None = Field(None, description="Short for one user message.")
    files: list[SentFile] | None = Field(None, description="Ours. Those of the message in `input`.")
    max_steps: MaxSteps | None = Field(None, description="By default, the agent's.")
    if_busy: IfBusy | None = Field(None, description="Ours. By default, the agent's.")
    merge_seconds: MergeSeconds | None = Field(None, description="Ours. How long it waits for others to merge with.")
    respond: StrictBool = Field(True, description="Ours. False only stores the messages, and calls no model.")
    template: str | None = Field(None, max_length=100, description="Ours. Creates a missing `key:` agent from it.")
    conversation_key: Name | None = Field(None, description="Ours. Names a conversation, which is created if missing.")
    override_model: Handle | None = None
    override_system: Small[str] | None = Field(None, description="Replaces the agent's `system` for this turn.")
    include_memory: bool = Field(True, description="Ours. False makes `override_system` the whole system prompt.")
    enable_thinking: bool = Field(True, description="False turns the model's reasoning off for this turn.")
    callback_url: CallbackUrl | None = None
    audience: Audience | None = Field(None, description="Ours. `customer` shows the turn to talk keys.")
    aside: bool = Field(False, description="Ours. It is answered at once, and no later turn sees it.")
    context: RequestContext | None = Field(None, description="Ours. For this turn's tools, and never for the model.")
    secrets: RequestSecrets | None = Field(None, description="Ours. As `context`, but encrypted.")
    response_format: TurnFormatInput | None = Field(None, description="Ours. For this turn, in place of the agent's.")

    @model_validator(mode="before")
    @classmethod
    def _input_is_a_message(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (data.get("input") is None) == (not data.get("messages")):
            raise ValueError("give either `input` or `messages`")
        if data.get("input") is None:
            if data.get("files"):
                raise ValueError("`files` goes with `input`. With `messages`, give it on the message")
            return data
        message = {"role": "user", "content": data["input"], "files": data.get("files")}
        return {**data, "input": None, "files": None, "messages": [message]}

    @model_validator(mode="after")
    def _has_a_system_prompt(self) -> Self:
        if not (self.include_memory or self.override_system):
            raise ValueError("`include_memory: false` needs `override_system`")
        return self

    @model_validator(mode="after")
    def _is_one_request(self) -> Self:
        if any(isinstance(message, AnswerInput) for message in self.messages[1:]):
            raise ValueError("an approval or a tool's result must be the first of the `messages`, and the only such")
        if sum(len(each.files) for each in self.messages if isinstance(each, SentMessage)) > MAX_FILES:
            raise ValueError(f"`files`: a request can have {MAX_FILES}")
        if self.aside and (self.client_tools or isinstance(self.messages[0], AnswerInput)):
            raise ValueError("an `aside` never pauses, so it can have neither `client_tools` nor an answer")
        if isinstance(self.messages[-1], AnswerInput) and (self.if_busy or self.merge_seconds or not self.respond):
            raise ValueError(
                "an answer goes on with its own turn, so it has no `if_busy`, `merge_seconds` or `respond`"
            )
        check_sending(self.if_busy, self.merge_seconds, respond=self.respond, aside=self.aside)
        if len({tool.name for tool in self.client_tools}) < len(self.client_tools):
            raise ValueError("two `client_tools` have the same name")
        return self


class StreamableRequest(SendRequest):
    streaming: bool = False
    background: bool = Field(False, description="Gives events a `seq_id`, from which the stream can be resumed.")
    stream_tokens: bool = False
    include_pings: bool = True
