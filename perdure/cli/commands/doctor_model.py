"""`perdure doctor --model`: tries on a real model each thing that an agent will ask of it."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from uuid import uuid4

from perdure.cli.findings import Doubt, report
from perdure.cli.screen import say
from perdure.domain.base import now
from perdure.domain.errors import Refusal, SetupError
from perdure.domain.hosts import is_loopback
from perdure.domain.json_schema import unwrapped
from perdure.domain.models.models import Model, ModelSettings, ResponseFormat
from perdure.domain.models.prompts import Prompt
from perdure.domain.runs.messages import Delta, Message, Reasoning, Role, Text, ToolResult
from perdure.domain.runs.steps import Usage
from perdure.domain.tools.tools import ToolSchema
from perdure.embedded.stack import local_services
from perdure.llm.catalog import Catalog
from perdure.llm.dialects.requests import request_for
from perdure.llm.draft import Draft
from perdure.llm.faults import BadKey, FaultKind, ProviderFault
from perdure.llm.providers import Providers
from perdure.llm.schemas import adapted
from perdure.logs import configure_logging
from perdure.memory.context import prompt_texts
from perdure.settings import Settings, load_settings

OUTPUT_TOKENS = 2_000
# Hosted providers cache no prompt under some thousands of tokens. A local model would take minutes to read so many.
HOSTED_CACHE_LINES, LOCAL_CACHE_LINES = 400, 15

_SYSTEM = "You are a helpful assistant. Be brief."
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = ToolSchema(name="get_weather", description="Get the temperature in one city.", parameters=_CITY)
_ONE_CITY = "What is the temperature in Oslo?"


def try_model(handle: str, data_dir: Path | None) -> bool:
    """Prints a finding for each check, and returns whether none failed."""
    given = load_settings(data_dir=data_dir).model_copy(update={"model": handle})
    configure_logging("error", "text")
    with local_services(given, only_model=True) as settings:
        return asyncio.run(_run(settings, handle))


async def _run(settings: Settings, handle: str) -> bool:
    providers = Providers(settings)
    try:
        catalog = Catalog(providers, None)
        plain = await catalog.resolve(handle, ModelSettings())
        return await _Trial(providers, plain, await catalog.resolve(handle, ModelSettings(reasoning=True))).run()
    except Refusal as refusal:
        raise SetupError(str(refusal)) from None
    finally:
        await providers.close()


@dataclass(frozen=True)
class _Answer:
    message: Message
    usage: Usage
    deltas: list[Delta]
    seconds: float  # Until its first piece.


class _Trial:
    def __init__(self, providers: Providers, model: Model, reasoner: Model) -> None:
        self._providers, self._model, self._reasoner = providers, model, reasoner
        self._endpoint = providers.endpoints.of(model.handle)
        self._usage = Usage()
        self._settings_used: list[str] = []
        self._first: _Answer | None = None

    async def run(self) -> bool:
        endpoint, model = self._endpoint, self._model
        say(f"{model.handle}: profile {endpoint.provider_name}, dialect {endpoint.dialect}, window {model.window:,}")
        if not await self._report("Reply", self._reply):
            return False
        checks = {
            "Stream": self._stream,
            "Call, result": self._call,
            "Parallel calls": self._parallel_calls,
            "Reasoning back": self._reasoning,
            "Typed answer": self._typed_answer,
            "Cache": self._cache,
        }
        passed = [await self._report(name, check) for name, check in checks.items()]
        cost = self._providers.prices.cost(model.handle, self._usage, now())
        say(f"It took {self._usage.total_tokens:,} tokens" + (f", about ${cost:.2f}." if cost is not None else "."))
        return all(passed)

    async def _report(self, name: str, check: Callable[[], Awaitable[str]]) -> bool:
        async def checked() -> str:
            self._settings_used.clear()
            finding = await check()
            if self._settings_used:
                raise Doubt(f"{finding}, but only at a second try. Set {' '.join(self._settings_used)}")
            return finding

        return await report(name, checked)

    async def _reply(self) -> str:
        self._first = await self._ask([_said("Count from one to ten, in words.")])
        return f"began after {self._first.seconds:.1f} s"

    async def _stream(self) -> str:
        assert self._first
        if (pieces := sum(delta.kind == "text" for delta in self._first.deltas)) < 2:
            raise Doubt("The reply came in one piece. If a proxy is in between, turn its buffering off.")
        if not self._first.usage.prompt_tokens:
            raise Doubt(f"It reports no usage, so tokens are estimated.{self._advice('stream_options', True)}")
        return f"{pieces} pieces, with usage"

    async def _call(self) -> str:
        _, answer = await self._round_trip(self._model, _ONE_CITY, must_call=True)
        if "17" not in answer.message.text:
            raise Doubt(f"It took the result, but did not use it: {answer.message.text[:100]!r}")
        return "it called the tool, and used the result"

    async def _parallel_calls(self) -> str:
        question = "What is the temperature in Oslo, and in Lima? Look both up at once."
        calling, _ = await self._round_trip(self._model, question)
        if len(calling.message.calls) < 2:
            raise Doubt("It made one call at a time, which works, in more steps.")
        return f"{len(calling.message.calls)} calls in one reply"

    async def _reasoning(self) -> str:
        profile = self._providers.profile("", self._reasoner)
        if profile.efforts == () and profile.dialect != "messages":
            return "the model does not reason"
        question = "Of the capitals of Norway and Peru, work out which is further north, and get its temperature."
        try:
            calling, _ = await self._round_trip(self._reasoner, question)
        except SetupError as error:
            if "effort" in str(error):
                raise Doubt(f"It cannot be asked to reason. {error}{self._advice('efforts', [])}") from None
            raise
        if not any(isinstance(part, Reasoning) for part in calling.message.parts):
            raise Doubt("It showed no reasoning, so there was none to send back.")
        return "it took the conversation back after reasoning and a call"

    async def _typed_answer(self) -> str:
        wanted = ResponseFormat(json_schema=_CITY)
        system = f"{_SYSTEM}\n\n{prompt_texts.format_instructions(wanted)}"
        answer = await self._ask([_said("Which city is the capital of Peru?")], system=system, wanted=wanted)
        if violation := unwrapped(answer.message.text, wanted)[1]:
            raise SetupError(
                f"The answer did not fit: {violation}.{self._advice('response_format', 'json_schema', 'json_object')}"
            )
        return answer.message.text.strip()[:60].replace("\n", " ")

    async def _cache(self) -> str:
        is_local = self._endpoint.dialect == "ollama" or is_loopback(urlsplit(self._endpoint.url).hostname or "")
        lines = range(LOCAL_CACHE_LINES if is_local else HOSTED_CACHE_LINES)
        system = "\n".join(
            [f"Ledger {uuid4()}.", *(f"Shelf {n} holds {n * 7 % 90} jars of plum jam." for n in lines), _SYSTEM]
        )
        history = [_said("Say yes.")]
        first = await self._ask(history, system=system)
        second = await self._ask([*history, first.message, _said("Say no.")], system=system)
        if cached := second.usage.cached_tokens:
            return f"{cached:,} of {second.usage.prompt_tokens:,} tokens came from it"
        if is_local and second.seconds < first.seconds / 2:
            return f"not reported, but the reply began after {second.seconds:.1f} s, against {first.seconds:.1f} s"
        advice = self._advice("automatic_cache", False) if self._endpoint.dialect == "messages" else ""
        raise Doubt(f"No hit was reported, so each step may pay for its whole prompt.{advice}")

    async def _round_trip(self, model: Model, question: str, *, must_call: bool = False) -> tuple[_Answer, _Answer]:
        """Asks a question that needs the tool, and gives each call a result."""
        calling = await self._ask([_said(question)], model, with_tool=True, must_call=must_call)
        calls = calling.message.calls
        if not calls or any(call.name != _WEATHER.name or "city" not in call.parsed() for call in calls):
            raise SetupError(
                f"It made no valid call: {calling.message.written[:100]!r}. Use a model that is trained to call tools."
                f"{self._advice('inline_tags', True)} On a server of your own, turn on its parser of tool calls."
            )
        results = [
            Message(
                role=Role.TOOL,
                parts=[ToolResult(call_id=call.id, tool=call.name, text=json.dumps({"celsius": 17 + at}), ok=True)],
                call_index=at,
            )
            for at, call in enumerate(calls)
        ]
        # As a notice does in a real turn, a user's message follows the results.
        history = [_said(question), calling.message, *results, _said("Tell me what you found, in digits.")]
        return calling, await self._ask(history, model, with_tool=True)

    async def _ask(
        self,
        messages: list[Message],
        model: Model | None = None,
        *,
        system: str = _SYSTEM,
        with_tool: bool = False,
        must_call: bool = False,
        wanted: ResponseFormat | None = None,
    ) -> _Answer:
        """Sends a prompt as a worker would, again if the provider's complaint has a remedy."""
        model = model or self._model
        while True:
            profile = self._providers.profile("", model)
            tools = [_WEATHER.but(parameters=adapted(_CITY, profile))] if with_tool else []
            names = [tool.name for tool in tools]
            prompt = Prompt(
                model,
                profile,
                model.window,
                system,
                messages,
                tools,
                names,
                must_call,
                OUTPUT_TOKENS,
                wanted,
                "perdure-doctor",
            )
            try:
                return await self._send(prompt)
            except ProviderFault as fault:
                if not self._providers.adapt("", model, profile, fault):
                    raise SetupError(f"{fault}{self._hint(fault)}") from None
                self._settings_used.append(self._providers.setting_for(model.handle, fault))

    async def _send(self, prompt: Prompt) -> _Answer:
        started, arrivals = time.monotonic(), list[tuple[float, Delta]]()
        draft = Draft(on_delta=lambda delta: arrivals.append((time.monotonic(), delta)))
        await self._providers.complete(
            prompt.model.handle, prompt.profile, request_for(prompt), draft, background=False
        )
        self._usage += draft.usage
        message = Message(role=Role.ASSISTANT, parts=draft.parts())
        began = arrivals[0][0] if arrivals else time.monotonic()
        return _Answer(message, draft.usage, [delta for _, delta in arrivals], began - started)

    def _hint(self, fault: ProviderFault) -> str:
        """What to look at, where the fault does not say so itself."""
        if fault.remedy or isinstance(fault, BadKey):
            return ""
        if fault.status == 404 or (fault.kind is FaultKind.PASSING and not fault.status):
            return f" Check the model's id, and that the API is at {self._endpoint.url or 'this region'}."
        if fault.kind is FaultKind.UNCLEAR:
            return f" Try naming its profile, as in {self._endpoint.setting('profile', 'vllm')}, or its dialect."
        return ""

    def _advice(self, field: str, *values: object) -> str:
        """Suggests the first of some values that a field of the profile does not have."""
        current = getattr(self._providers.profile("", self._model), field)
        others = [value for value in values if value != current]
        return f" Try {self._endpoint.setting(field, others[0])}" if others else ""


def _said(text: str) -> Message:
    return Message(role=Role.USER, parts=[Text(text=text)])
