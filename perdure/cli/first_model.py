"""Finds a model for someone who has set none up: a running Ollama, or else one that we run ourselves."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import httpx2
import typer

from perdure.cli.screen import aside
from perdure.domain.errors import SetupError
from perdure.embedded import llama, programs
from perdure.settings import Settings

NO_MODEL = f"""\
No model is set up. Give the server one of these, in its environment:

  export ANTHROPIC_API_KEY=...
  export OPENAI_API_KEY=...
  export OLLAMA_BASE_URL=http://127.0.0.1:11434     # a running Ollama
  export OPENAI_BASE_URL=http://127.0.0.1:8080/v1   # vLLM, LM Studio, or any compatible server
  export PERDURE_MODEL=local/{llama.DEFAULT_MODEL}   # or local/PATH.gguf: Perdure runs it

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
    aside("No API key or model server is set up. Perdure can run an open model on this machine, with llama.cpp.", "")
    if not typer.confirm("Do that? The default model is a download of 2.5 GB.", default=True, err=True):
        raise SetupError(NO_MODEL)
    return _local(
        settings, typer.prompt("A repository on huggingface.co, or a .gguf file", llama.DEFAULT_MODEL, err=True).strip()
    )


def _running_ollama() -> str | None:
    host = os.environ.get("OLLAMA_HOST") or "127.0.0.1"
    with suppress(httpx2.HTTPError, httpx2.InvalidURL, ValueError, AttributeError):
        url = httpx2.URL(host if "://" in host else f"http://{host}")
        base = str(url if url.port or "://" in host else url.copy_with(port=11434)).rstrip("/")
        if httpx2.get(f"{base}/v1/models", timeout=2, trust_env=False).json().get("data"):
            return base
        aside("Ollama is running, but has no model. `ollama pull qwen3:4b-instruct` fetches one that calls tools.")
    return None


def absolute(handle: str) -> str:
    """A local file's handle is stored with the agent, and must work from any folder."""
    is_file = handle.startswith("local/") and handle.lower().endswith(".gguf")
    return f"local/{Path(handle.removeprefix('local/')).expanduser().resolve()}" if is_file else handle


def _local(settings: Settings, name: str) -> dict[str, str]:
    """Downloads here, where progress can be seen."""
    name = absolute(f"local/{name}").removeprefix("local/")
    llama.weights(name, settings.cache_dir)
    programs.install(programs.LLAMA, settings.cache_dir)
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    (settings.data_dir / _REMEMBERED).write_text(name)
    return {"PERDURE_MODEL": f"local/{name}"}
