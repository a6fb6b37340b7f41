"""Makes an Ollama template that can show tools from the Jinja chat template in a GGUF file, which Ollama cannot run.

The file's template is run on a sample conversation, to learn what it puts between turns. Tools, calls and results are
then written inside those turns, in the `<tool_call>` form that most open models know.
"""

import re
from pathlib import Path
from typing import NoReturn

from perdure.domain.base import Json
from perdure.domain.errors import SetupError

TOOL_TURNS = """\
OPENING{{ .System }}{{ if .Tools }}

# Tools

These are the functions that you can call:
<tools>
{{ range .Tools }}{{ json .Function }}
{{ end }}</tools>

To call one, write a JSON object with its name and arguments in <tool_call></tool_call> tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{{ end }}FIRST_USER{{ $last := "" }}
{{- range .Messages }}
{{- if eq .Role "assistant" }}TO_ASSISTANT{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ json .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}{{ $last = .Role }}
{{- else if ne .Role "system" }}
{{- if eq $last "assistant" }}TO_USER{{ else if $last }}
{{ end }}
{{- if eq .Role "tool" }}<tool_response>
{{ .Content }}
</tool_response>{{ else }}{{ .Content }}{{ end }}{{ $last = .Role }}
{{- end }}
{{- end }}ENDING"""

_GAPS = ("OPENING", "FIRST_USER", "TO_ASSISTANT", "TO_USER", "ENDING")
_MARK, _DATE = "\ue000", "\ue001"  # Private characters, which no template holds.
_ROLES = ("system", "user", "assistant", "user")
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"  # Jinja drops a template's own last newline.
)


def metadata_of(path: Path) -> Json:
    """A GGUF file's chat template and sampling, and its end-of-turn token as `eos_token`."""
    from gguf import GGUFReader

    try:
        fields = GGUFReader(path).fields
    except (ValueError, LookupError, OSError) as error:
        raise SetupError(f"{path} is not a whole GGUF file: {error}") from None
    wanted = ("tokenizer.chat_template", "general.sampling.")
    metadata = {name: field.contents() for name, field in fields.items() if name.startswith(wanted)}
    tokens, end = fields.get("tokenizer.ggml.tokens"), fields.get("tokenizer.ggml.eos_token_id")
    return {**metadata, "eos_token": tokens.contents(end.contents()) if tokens and end else ""}


def with_tools(metadata: Json) -> str:
    source, end = metadata.get("tokenizer.chat_template") or _CHATML, metadata["eos_token"]
    gaps = _between_turns(source, _ROLES, end)
    if not gaps and (plain := _between_turns(source, _ROLES[1:], end)):
        gaps = [plain[0], "\n\n", *plain[1:]]  # It has no place for a system prompt but the user's first turn.
    if not gaps:
        raise SetupError(
            "The model's chat template could not be read. Serve it with a llama-server of your own, "
            "and set PERDURE_LOCAL_MODEL_URL."
        )
    if gaps[1].strip() and gaps[3].endswith(gaps[1].lstrip()):
        gaps[1] = gaps[3]  # Some close the system's turn only when they are given tools.
    literal = (gap.replace("{{", '{{ "{{" }}').replace(_DATE, "{{ currentDate }}") for gap in gaps)
    filled = dict(zip(_GAPS, literal, strict=True))
    return re.sub("|".join(_GAPS), lambda found: filled[found[0]], TOOL_TURNS)


def _between_turns(source: str, roles: tuple[str, ...], eos_token: str) -> list[str] | None:
    """The texts around a sample's messages, or None if the template does not show each of them once and in order."""
    from jinja2 import TemplateError
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    try:
        # The `generation` tag marks what a model is trained on, and prints nothing.
        text = environment.from_string(
            re.sub(r"(\{%-?\s*(end)?)generation", lambda tag: tag[1] + ("if" if tag[2] else "if true"), source)
        ).render(
            messages=[{"role": role, "content": f"{_MARK}{at}{_MARK}"} for at, role in enumerate(roles)],
            add_generation_prompt=True,
            enable_thinking=False,  # On a processor, thinking aloud takes minutes.
            bos_token="",  # Ollama adds it.
            eos_token=eos_token,
            strftime_now=lambda _: _DATE,
            raise_exception=refuse,
        )
    except (TemplateError, TypeError, ValueError):
        return None
    pieces = text.split(_MARK)
    return pieces[::2] if pieces[1::2] == [str(at) for at in range(len(roles))] else None
