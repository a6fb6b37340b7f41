"""Finds a model for someone who has set none up: a running Ollama, or else one that we run ourselves."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import typer

from perdure.cli.screen import aside
from perdure.domain.errors import SetupError
from perdure.embedded import programs
from perdure.embedded.weights import DEFAULT_MODEL, weights
from perdure.settings import Settings

NO_MODEL = f"""\
No model is set up. Give the server one of these, in its environment:

  export ANTHROPIC_API_KEY=...
  export OPENAI_API_KEY=...                         # or GEMINI_, OPENROUTER_, and others in docs/providers.md
  export OLLAMA_BASE_URL=http://127.0.0.1:11434     # a running Ollama
  export OPENAI_BASE_URL=http://127.0.0.1:8080/v1   # vLLM, LM Studio, or any compatible server
  export PERDURE_MODEL=local/{DEFAULT_MODEL}   # or local/PATH.gguf: Perdure runs it

`perdure demo` works without one."""
_REMEMBERED = "local-model"


def environment_for(settings: Settings, wanted: str | None) -> dict[str, str]:
    """What to add to the environment of a server that is about to be started."""
    from perdure.llm.endpoints import Endpoints

    if (named := wanted or settings.model or "").startswith("local/"):
        return _local(settings, named.removeprefix("local/"))
    if named or Endpoints(settings).configured():
        return {}
    if (remembered := settings.data_dir / _REMEMBERED).exists():
        return _local(settings, remembered.read_text())
    if url := _running_ollama():
        aside(f"Using the Ollama at {url}.")
        return {"OLLAMA_BASE_URL": url}
    if not sys.stdin.isatty():
        raise SetupError(NO_MODEL)
    aside("No API key or model server is set up. Perdure can run an open model on this machine.", "")
    if not typer.confirm("Do that? The default model is a download of 2.5 GB.", default=True, err=True):
        raise SetupError(NO_MODEL)
    return _local(
        settings, typer.prompt("A repository on huggingface.co, or a .gguf file", DEFAULT_MODEL, err=True).strip()
    )


def _running_ollama() -> str | None:
    host = os.environ.get("OLLAMA_HOST") or "127.0.0.1"
    with suppress(httpx2.HTTPError, httpx2.InvalidURL, ValueError, AttributeError):
        url = httpx2.URL(host if "://" in host else f"http://{host}")
        base = str(url if url.port or "://" in host else url.copy_with(port=11434)).rstrip("/")
        with httpx2.Client(base_url=base, timeout=5, trust_env=False) as ollama:
            if any(_calls_tools(ollama, model["id"]) for model in ollama.get("/v1/models").json().get("data") or ()):
                return base
        aside("Ollama is running, but has no model that calls tools. `ollama pull qwen3:4b-instruct` fetches one.")
    return None


def _calls_tools(ollama: httpx2.Client, model_id: str) -> bool:
    """True unless Ollama says that it does not. Old versions do not say."""
    shown = ollama.post("/api/show", json={"model": model_id})
    return not shown.is_success or "tools" in shown.json().get("capabilities", ["tools"])


def absolute(handle: str) -> str:
    """A local file's handle is stored with the agent, and must work from any folder."""
    is_file = handle.startswith("local/") and handle.lower().endswith(".gguf")
    return f"local/{Path(handle.removeprefix('local/')).expanduser().resolve()}" if is_file else handle


def _local(settings: Settings, name: str) -> dict[str, str]:
    """Downloads here, where progress can be seen."""
    name = absolute(f"local/{name}").removeprefix("local/")
    weights(name, settings.cache_dir)
    programs.install(programs.OLLAMA, settings.cache_dir)
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    (settings.data_dir / _REMEMBERED).write_text(name)
    return {"PERDURE_MODEL": f"local/{name}"}
